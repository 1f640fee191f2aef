//! Reads the state of NICs from sysfs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use fabtrace_clues::Nic;
use rustix::fs::OFlags;

/// The counters that a sound link never raises, by their path under an interface,
const INTERFACE_ERRORS: [&str; 4] = [
    "carrier_down_count",
    "statistics/rx_errors",
    "statistics/tx_errors",
    "statistics/rx_crc_errors",
];
/// and under a port of an RDMA card.
const PORT_ERRORS: [&str; 7] = [
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/retrans_timeout_events",
];
/// A host of many containers has thousands of interfaces.
const MAX_NICS: usize = 128;
const MAX_TEXT: u64 = 4096;

/// The NICs under `sys`, which is where sysfs is mounted.
pub(crate) fn read(sys: &Path) -> Vec<Nic> {
    let cards = entries(&sys.join("class/infiniband"));
    let ports = cards.flat_map(|(card, dir)| {
        entries(&dir.join("ports")).map(move |(number, dir)| port(&card, &number, &dir))
    });
    let mut interfaces = Vec::from_iter(entries(&sys.join("class/net")));
    interfaces.retain(|(name, dir)| name != "lo" && dir.is_dir() && !is_another_hosts(dir));
    let interfaces = (interfaces.into_iter()).map(|(name, dir)| interface(name, &dir));
    ports.chain(interfaces).take(MAX_NICS).collect()
}

/// Whether it is a bridge, or a virtual port of one. Those come and go with containers.
fn is_another_hosts(interface: &Path) -> bool {
    let has = |entry| interface.join(entry).exists();
    !has("device") && (has("bridge") || has("brport"))
}

fn interface(name: String, dir: &Path) -> Nic {
    Nic {
        name,
        up: text(dir, "carrier") == "1",
        speed_mbps: text(dir, "speed").parse().ok(),
        errors: errors(dir, &INTERFACE_ERRORS),
        at_start: None,
    }
}

fn port(card: &str, number: &str, dir: &Path) -> Nic {
    // As in `400 Gb/sec (4X NDR)`.
    let rate = text(dir, "rate");
    let gbps = rate.split(' ').next().and_then(|n| n.parse::<f64>().ok());
    Nic {
        name: match number {
            "1" => card.to_owned(),
            _ => format!("{card}:{number}"),
        },
        up: text(dir, "state").ends_with("ACTIVE"),
        speed_mbps: gbps.map(|gbps| (gbps * 1e3) as u32),
        errors: errors(dir, &PORT_ERRORS),
        at_start: None,
    }
}

fn errors(dir: &Path, counters: &[&str]) -> BTreeMap<String, u64> {
    let raised = counters.iter().filter_map(|path| {
        let count = text(dir, path).parse().ok().filter(|&count| count > 0)?;
        Some((path.rsplit('/').next()?.to_owned(), count))
    });
    raised.collect()
}

/// Empty if there is no such attribute, or if the kernel will not say while the link is down.
fn text(dir: &Path, attribute: &str) -> String {
    // In a container, a pipe or a file with no end may have been mounted there.
    let flags = (OFlags::NONBLOCK | OFlags::NOFOLLOW).bits().cast_signed();
    let file = File::options()
        .read(true)
        .custom_flags(flags)
        .open(dir.join(attribute));
    let text = file
        .and_then(|file| io::read_to_string(file.take(MAX_TEXT)))
        .unwrap_or_default();
    text.trim().to_owned()
}

/// The names and paths in a folder, sorted.
fn entries(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let found = fs::read_dir(dir).into_iter().flatten().flatten();
    let named = found.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()));
    BTreeMap::from_iter(named).into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_and_interfaces_are_read_and_bridges_are_not() {
        let sys = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
            ("infiniband/mlx5_0/ports/1/rate", "2.5 Gb/sec (1X SDR)"),
            ("infiniband/mlx5_0/ports/1/counters/symbol_error", "65535"),
            ("infiniband/mlx5_0/ports/1/counters/link_downed", "0"),
            ("infiniband/mlx5_0/ports/2/state", "1: DOWN"),
            ("net/eth0/carrier", "1"),
            ("net/eth0/speed", "-1"),
            ("net/docker0/bridge/stp_state", "0"),
            ("net/lo/carrier", "1"),
        ] {
            let path = sys.path().join("class").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let nics = read(sys.path());
        let found = Vec::from_iter(nics.iter().map(|n| (&*n.name, n.up, n.speed_mbps)));
        let expected = [
            ("mlx5_0", true, Some(2500)),
            ("mlx5_0:2", false, None),
            ("eth0", true, None),
        ];
        assert_eq!(found, expected);
        assert_eq!(nics[0].errors, [("symbol_error".into(), 65535)].into());
    }
}
