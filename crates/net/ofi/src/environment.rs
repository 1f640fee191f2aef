//! What only the environment can say to NCCL and libfabric.
//!
//! The library cannot set a variable, since `setenv` races with the host's threads. The command
//! supplies those that are listed here, and the library reports any that is missing.

use std::ffi::{OsString, c_int};
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fabtrace_fabric::Error;
use fabtrace_settings::parse;
use fabtrace_topology::Disguise;

use crate::ec2::Instance;
use crate::gpu::WITHOUT_LL128;
use crate::select::Choice;
use crate::variable;

const TOPOLOGY: &str = "NCCL_TOPO_FILE";

/// A variable that the user has not set, and should.
#[derive(Debug)]
pub(crate) struct Need {
    name: &'static str,
    value: Value,
    /// What happens without it, if that deserves a warning of its own.
    harm: Option<&'static str>,
}

#[derive(Debug)]
enum Value {
    Text(&'static str),
    /// The path of a file with this content.
    File(String),
}

/// The variables that `choice` needs and this process lacks.
pub(crate) fn needs(choice: &Choice) -> Vec<Need> {
    let quirks = choice.profile.quirks;
    let text = |name, value, harm| Need {
        name,
        value: Value::Text(value),
        harm,
    };
    let mut needs: Vec<_> = quirks
        .variables
        .iter()
        .map(|v| text(v.name, v.value, v.harm))
        .collect();
    let tuning = choice.instance.into_iter().flat_map(Instance::variables);
    needs.extend(tuning.map(|(name, value)| text(name, value, None)));
    if !quirks.is_tcp() && !choice.allows_ll128() {
        // On these cards AWS does not trust LL either, which needs each 8 bytes to land whole.
        let protocols = choice.instance.map_or(WITHOUT_LL128, |_| "Simple");
        needs.push(text("NCCL_PROTO", protocols, None));
    }
    if let Some(name) = quirks.fork_variable.filter(|_| fork_needs_help()) {
        let harm = "on this kernel a fork, as data loaders do, aborts the process or corrupts data";
        needs.push(text(name, "1", Some(harm)));
    }
    if let Some((xml, harm)) = topology_file(choice) {
        needs.push(Need {
            name: TOPOLOGY,
            value: Value::File(xml),
            harm: Some(harm),
        });
    }
    needs.retain(|need| !need.is_met());
    needs
}

impl Need {
    fn is_met(&self) -> bool {
        match self.value {
            Value::Text(_) => variable(self.name).is_some(),
            Value::File(_) => {
                // A hypervisor's own file is NCCL's default, and ours must not displace it.
                let default = || "/var/run/nvidia-topologyd/virtualTopology.xml".into();
                Path::new(&variable(self.name).unwrap_or_else(default)).is_file()
            }
        }
    }

    pub(crate) fn warning(&self) -> Option<String> {
        let (name, harm) = (self.name, self.harm?);
        let lack = match self.value {
            Value::Text(value) => format!("without {name}={value}"),
            Value::File(_) => format!("unless {name} names a topology file"),
        };
        Some(format!(
            "{lack}, {harm}; `fabtrace run` and `fabtrace info --env` set it"
        ))
    }

    /// The variable, once any file that it names is in `dir`.
    pub(crate) fn supply(self, dir: &Path) -> Result<(&'static str, OsString), Error> {
        let value = match self.value {
            Value::Text(value) => value.into(),
            Value::File(xml) => {
                let failed = |error| {
                    Error::new(
                        "writing the topology file",
                        format!("{}: {error}", dir.display()),
                    )
                };
                store(&xml, dir).map_err(failed)?.into()
            }
        };
        Ok((self.name, value))
    }
}

/// The file that this host needs, if any, and what happens without it.
fn topology_file(choice: &Choice) -> Option<(String, &'static str)> {
    if let Some(disguise) = choice.instance.and_then(|instance| instance.disguise) {
        let nics = Vec::from_iter(choice.nics.iter().filter_map(|nic| nic.pci.as_ref()));
        let harm = match disguise {
            Disguise::HiddenSwitches => "NCCL leaves GPUDirect off on this instance type",
            Disguise::HiddenSockets => "NCCL does not know which GPUs share a CPU",
        };
        return Some((disguise.nccl_xml(&nics, &choice.gpus)?, harm));
    }
    let places = |group: &Vec<usize>| {
        group
            .iter()
            .map(|&nic| choice.nics[nic].pci.as_ref())
            .collect()
    };
    let groups: Vec<_> = choice.groups.iter().filter_map(places).collect();
    let harm = "NCCL plans for the PCIe link of one NIC, and not for all of a device's rails";
    Some((fabtrace_topology::nccl_xml(&groups, &choice.gpus)?, harm))
}

/// The file is named after its content and appears whole, so many hosts can share the folder.
fn store(xml: &str, dir: &Path) -> io::Result<PathBuf> {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(xml);
    let path = std::path::absolute(dir.join(format!("topology-{hash:016x}.xml")))?;
    fs::create_dir_all(dir)?;
    let mut file = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(dir)?;
    file.write_all(xml.as_bytes())?;
    file.persist(&path)?;
    Ok(path)
}

/// Whether rdma-core must keep registered pages from children, and has not been told to.
fn fork_needs_help() -> bool {
    // efa aborts if it is given both huge pages and fork support, so the user's choice stands.
    let huge_pages =
        variable("FI_EFA_USE_HUGE_PAGE").is_some_and(|on| parse::switch(&on) == Ok(true));
    let told = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"]
        .into_iter()
        .any(|name| variable(name).is_some());
    !huge_pages && !told && !kernel_copies_pinned_pages()
}

/// Asks the rdma-core that libfabric loaded. One too old to be asked does not rely on the kernel.
fn kernel_copies_pinned_pages() -> bool {
    const IBV_FORK_UNNEEDED: c_int = 2;
    // SAFETY: the names are C strings, nothing new is loaded, and the function takes no argument.
    unsafe {
        let verbs = libc::dlopen(
            c"libibverbs.so.1".as_ptr(),
            libc::RTLD_NOW | libc::RTLD_NOLOAD,
        );
        if verbs.is_null() {
            return false;
        }
        let status: Option<unsafe extern "C" fn() -> c_int> =
            std::mem::transmute(libc::dlsym(verbs, c"ibv_is_fork_initialized".as_ptr()));
        status.is_some_and(|status| status() == IBV_FORK_UNNEEDED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topology_file_is_written_once_for_each_content() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("job");
        let supply = |xml: &str, dir: &Path| {
            Need {
                name: TOPOLOGY,
                value: Value::File(xml.into()),
                harm: None,
            }
            .supply(dir)
        };
        let [a, again, b] = ["<a/>", "<a/>", "<b/>"].map(|xml| supply(xml, &dir).unwrap().1);
        assert!(a == again && a != b);
        assert_eq!(fs::read_to_string(&a).unwrap(), "<a/>");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);

        let error = supply("<a/>", Path::new(&a)).unwrap_err();
        assert!(error.to_string().contains(a.to_str().unwrap()), "{error}");
    }
}
