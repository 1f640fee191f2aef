//! Grouping on described hosts, each laid out as the kernel lays out sysfs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use fabtrace_topology::{Disguise, Nic, Pci, Sysfs, group, group_by_count, nccl_xml, nearest_gpus};
use tempfile::TempDir;

struct Host {
    root: TempDir,
    buses: u32,
    nics: Vec<Nic>,
}

impl Host {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir_all(root.path().join("bus/pci/devices")).unwrap();
        Self {
            root,
            buses: 0,
            nics: Vec::new(),
        }
    }

    /// A switch for each entry, with that many GPUs and NICs, half of them on each NUMA node.
    fn with_switches(switches: &[(usize, usize)]) -> Self {
        let mut host = Self::new();
        for (index, &(gpus, nics)) in switches.iter().enumerate() {
            let bridge = host.bridge(2 * index / switches.len());
            let switch = host.switch(&bridge);
            (0..gpus).for_each(|_| host.gpu(&switch));
            (0..nics).for_each(|_| host.nic(&switch, 100_000));
        }
        host
    }

    fn sysfs(&self) -> Sysfs {
        Sysfs::at(self.root.path())
    }

    fn bridge(&mut self, numa_node: usize) -> PathBuf {
        let bridge = self
            .root
            .path()
            .join(format!("devices/pci0000:{:02x}", self.buses));
        fs::create_dir_all(&bridge).unwrap();
        fs::write(bridge.join("numa_node"), format!("{numa_node}\n")).unwrap();
        bridge
    }

    fn function(&mut self, parent: &Path, class: &str, vendor: &str, lanes: &str) -> PathBuf {
        let id = format!("0000:{:02x}:00.0", self.buses);
        self.buses += 1;
        let path = parent.join(&id);
        fs::create_dir(&path).unwrap();
        fs::copy(parent.join("numa_node"), path.join("numa_node")).unwrap();
        for (file, text) in [
            ("class", class),
            ("vendor", vendor),
            ("max_link_width", lanes),
        ] {
            fs::write(path.join(file), format!("{text}\n")).unwrap();
        }
        symlink(&path, self.root.path().join("bus/pci/devices").join(id)).unwrap();
        path
    }

    fn plug(&mut self, into: &Path, class: &str, vendor: &str, lanes: &str) -> PathBuf {
        let port = self.function(into, "0x060400", "0x1000", "16");
        self.function(&port, class, vendor, lanes)
    }

    fn switch(&mut self, into: &Path) -> PathBuf {
        self.plug(into, "0x060400", "0x1000", "16")
    }

    fn gpu(&mut self, into: &Path) {
        self.plug(into, "0x030200", "0x10de", "16");
    }

    fn nic(&mut self, into: &Path, speed_mbps: u32) {
        let path = self.plug(into, "0x020000", "0x1d0f", "8");
        let pci = self
            .sysfs()
            .function(path.file_name().unwrap().to_str().unwrap());
        self.nics.push(Nic { pci, speed_mbps });
    }

    fn groups(&self) -> Vec<Vec<usize>> {
        group(&self.nics, &self.sysfs().gpus(), 4)
    }

    fn xml(&self) -> Option<String> {
        let place = |&nic: &usize| self.nics[nic].pci.as_ref().unwrap();
        let groups: Vec<Vec<_>> = self
            .groups()
            .iter()
            .map(|g| g.iter().map(place).collect())
            .collect();
        nccl_xml(&groups, &self.sysfs().gpus())
    }
}

#[test]
fn eight_gpus_share_32_16_8_or_4_nics() {
    for (per_switch, rails) in [(8, 4), (4, 2), (2, 1), (1, 1)] {
        let host = Host::with_switches(&[(2, per_switch); 4]);
        let gpus = host.sysfs().gpus();
        assert_eq!(gpus.len(), 8);
        let all: Vec<_> = (0..4 * per_switch).collect();
        assert_eq!(host.groups(), all.chunks(rails).collect::<Vec<_>>());
        assert_eq!(host.xml().is_some(), rails > 1);
        for (index, nic) in host.nics.iter().enumerate() {
            let beside: Vec<_> = gpus[index / per_switch * 2..][..2].iter().collect();
            assert_eq!(nearest_gpus(nic.pci.as_ref().unwrap(), &gpus), beside);
        }
    }
}

#[test]
fn uneven_counts_use_every_nic_once() {
    let groups = Host::with_switches(&[(2, 5), (2, 0), (3, 2), (1, 6)]).groups();
    let expected: [&[_]; 6] = [&[0, 1, 2], &[3, 4], &[5], &[6], &[7, 8, 9], &[10, 11, 12]];
    assert_eq!(groups, expected);

    let sizes: Vec<_> = Host::with_switches(&[(2, 9)])
        .groups()
        .iter()
        .map(Vec::len)
        .collect();
    assert_eq!(
        sizes,
        [3, 2, 2, 2],
        "each GPU gets as many devices as the other"
    );
}

#[test]
fn nics_at_other_distances_or_speeds_stay_apart() {
    let mut host = Host::new();
    let near = host.bridge(0);
    let switch = host.switch(&near);
    host.gpu(&switch);
    for speed in [400_000, 25_000, 400_000] {
        host.nic(&switch, speed);
    }
    for numa_node in [0, 0, 1, 1] {
        let bridge = host.bridge(numa_node);
        host.nic(&bridge, 400_000);
    }
    let expected: [&[_]; 5] = [&[0, 2], &[1], &[3, 4], &[5], &[6]];
    assert_eq!(host.groups(), expected);
}

#[test]
fn without_pci_data_each_nic_is_a_device() {
    let mut host = Host::with_switches(&[(2, 0)]);
    host.nics = vec![
        Nic {
            pci: host.sysfs().nic("rxe0"),
            speed_mbps: 10_000
        };
        3
    ];
    assert_eq!(host.groups(), [[0], [1], [2]]);
    assert_eq!(Host::with_switches(&[(0, 2)]).groups(), [[0], [1]]);
    assert_eq!(Sysfs::at("/nonexistent").gpus(), []);
}

#[test]
fn a_forced_count_repeats_nics_to_fill_a_group() {
    assert_eq!(group_by_count(1, 3), [[0, 0, 0]]);
    assert_eq!(group_by_count(2, 4), [[0, 1, 0, 1]]);
    assert_eq!(group_by_count(5, 2), [[0, 1], [2, 3], [4, 4]]);
}

#[test]
fn the_file_widens_only_links_that_the_rails_do_not_share() {
    let mut host = Host::new();
    let bridge = host.bridge(1);
    let top = host.switch(&bridge);
    host.gpu(&top);
    for _ in 0..2 {
        let switch = host.switch(&top);
        host.nic(&switch, 100_000);
        host.nic(&switch, 100_000);
    }
    let expected = r#"<system version="1">
  <cpu numaid="1">
    <pci busid="0000:01:00.0">
      <pci busid="0000:05:00.0" link_width="32">
        <pci busid="0000:07:00.0" link_width="32"/>
      </pci>
    </pci>
  </cpu>
</system>
"#;
    assert_eq!(host.xml().unwrap(), expected);
}

#[test]
fn a_nic_is_found_by_name_through_a_virtio_device() {
    let host = Host::with_switches(&[(0, 1)]);
    let pci = host.nics[0].pci.clone().unwrap();
    let class = |name| {
        let folder = host.root.path().join("class").join(name);
        fs::create_dir_all(&folder).unwrap();
        folder
    };
    fs::create_dir(pci.path().join("virtio3")).unwrap();
    symlink(pci.path().join("virtio3"), class("net/eth0").join("device")).unwrap();
    fs::write(class("net/eth0").join("speed"), "-1\n").unwrap();
    fs::write(class("net/eth1").join("speed"), "25000\n").unwrap();
    fs::write(
        class("infiniband/mlx5_0").join("node_guid"),
        "0c42:a103:0012:34ab\n",
    )
    .unwrap();

    let sysfs = host.sysfs();
    assert_eq!(
        sysfs.nic("eth0").as_ref().map(Pci::bus_id),
        Some("0000:03:00.0")
    );
    assert_eq!(
        [sysfs.speed_mbps("eth0"), sysfs.speed_mbps("eth1")],
        [None, Some(25_000)]
    );
    assert_eq!(sysfs.node_guid("mlx5_0"), Some(0x0c42_a103_0012_34ab));
}

/// Two bare buses on two NUMA nodes, each with a NIC and two GPUs.
fn flat_host() -> (Host, Vec<Pci>) {
    let (mut host, mut nics) = (Host::new(), Vec::new());
    for numa_node in 0..2 {
        let bus = host.bridge(numa_node);
        let nic = host.function(&bus, "0x020000", "0x1d0f", "16");
        let id = nic.file_name().unwrap().to_str().unwrap();
        nics.extend(host.sysfs().function(id));
        (0..2).for_each(|_| _ = host.function(&bus, "0x030200", "0x10de", "16"));
    }
    (host, nics)
}

#[test]
fn what_a_hypervisor_hides_is_put_back() {
    let (host, nics) = flat_host();
    let (nics, gpus) = (Vec::from_iter(&nics), host.sysfs().gpus());
    // The elements in order, by their first attribute.
    let outline = |disguise: Disguise| {
        let xml = disguise.nccl_xml(&nics, &gpus).unwrap();
        let first = |line: &str| line.split('"').nth(1).unwrap_or("/").replace("0000:", "");
        Vec::from_iter(xml.lines().skip(1).map(first)).join(" ")
    };
    assert_eq!(
        outline(Disguise::HiddenSwitches),
        "0 ffff:ff:01.0 01:00.0 02:00.0 00:00.0 / / 1 ffff:ff:02.0 04:00.0 05:00.0 03:00.0 / / /"
    );
    assert_eq!(
        outline(Disguise::HiddenSockets),
        "0 01:00.0 02:00.0 / 1 04:00.0 05:00.0 00:00.0 03:00.0 / /"
    );
    assert_eq!(Disguise::HiddenSwitches.nccl_xml(&nics, &[]), None);
}

#[test]
fn a_cards_port_is_its_first_that_is_active() {
    let host = Host::new();
    for (port, state) in [(1, "1: DOWN"), (2, "4: ACTIVE"), (10, "4: ACTIVE")] {
        let port = (host.root.path()).join(format!("class/infiniband/mlx4_0/ports/{port}"));
        fs::create_dir_all(&port).unwrap();
        fs::write(port.join("state"), format!("{state}\n")).unwrap();
    }
    assert_eq!(host.sysfs().active_port("mlx4_0"), Some(2));
    assert_eq!(host.sysfs().active_port("mlx4_1"), None);
}
