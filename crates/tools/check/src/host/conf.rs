//! The variables that NCCL takes from its files, and sets in a job before it loads the plugin.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

/// The environment comes before the user's file, that before the system's, and an earlier line
/// before a later one.
pub(super) fn variables() -> BTreeMap<String, String> {
    let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
    let users = (named.map(PathBuf::from)).or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    let mut variables = BTreeMap::new();
    for path in users.into_iter().chain(["/etc/nccl.conf".into()]) {
        let bytes = fs::read(path).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        for (name, value) in lines.filter_map(|line| line.split_once('=')) {
            if !name.is_empty() && env::var_os(name).is_none() {
                variables.entry(name.into()).or_insert_with(|| value.into());
            }
        }
    }
    variables
}
