//! Whether systemd-logind will remove this user's shared memory when their last session ends.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use crate::files_in;

/// It leaves the users below this alone.
const FIRST_ORDINARY_USER: u32 = 1000;
/// Where its settings are, the strongest last.
const FOLDERS: [&str; 4] = ["usr/lib", "usr/local/lib", "run", "etc"];

/// Whether `dir` is emptied when this user logs out of this host, even while their jobs run.
pub fn is_emptied_at_logout(dir: &Path) -> bool {
    dir.starts_with("/dev/shm") && removes_ipc(Path::new("/"), geteuid().as_raw())
}

fn removes_ipc(root: &Path, user: u32) -> bool {
    let is_running = root.join("run/systemd/seats").exists();
    is_running && user >= FIRST_ORDINARY_USER && !lingers(root, user) && is_switched_on(root)
}

fn lingers(root: &Path, user: u32) -> bool {
    let state = fs::read_to_string(root.join(format!("run/systemd/users/{user}")));
    let state = state.unwrap_or_default();
    let name = state.lines().find_map(|line| line.strip_prefix("NAME="));
    name.is_some_and(|name| root.join("var/lib/systemd/linger").join(name).exists())
}

fn is_switched_on(root: &Path) -> bool {
    let folders = FOLDERS.map(|folder| root.join(folder).join("systemd"));
    let main = folders.iter().map(|folder| folder.join("logind.conf"));
    let added = |folder: &PathBuf| files_in(&folder.join("logind.conf.d"), "conf");
    let mut added = Vec::from_iter(folders.iter().flat_map(added).flatten());
    added.sort_by(|one, other| one.file_name().cmp(&other.file_name()));
    let files = main
        .rev()
        .find(|path| path.exists())
        .into_iter()
        .chain(added);
    let text = Vec::from_iter(files.flat_map(fs::read_to_string)).join("\n");
    let last = |key| {
        let mut pairs = text.lines().rev().filter_map(|line| line.split_once('='));
        pairs.find_map(|(name, value)| (name.trim() == key).then_some(value.trim()))
    };
    // Distributions build it with different defaults, and show theirs as a comment.
    let value = last("RemoveIPC").or_else(|| last("#RemoveIPC"));
    !value.is_some_and(|value| ["no", "false", "off", "0"].contains(&&*value.to_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_strongest_setting_decides_for_ordinary_users_who_do_not_linger() {
        let root = tempfile::tempdir().unwrap();
        assert!(!removes_ipc(root.path(), 1000));
        for (path, text, expected) in [
            ("run/systemd/seats/seat0", "", true),
            ("etc/systemd/logind.conf", "#RemoveIPC=no", false),
            (
                "etc/systemd/logind.conf",
                "RemoveIPC=yes\n#RemoveIPC=no",
                true,
            ),
            ("etc/systemd/logind.conf.d/1.conf", "RemoveIPC = No", false),
            ("usr/lib/systemd/logind.conf.d/2.conf", "RemoveIPC=1", true),
            ("run/systemd/users/1000", "NAME=ada", true),
            ("var/lib/systemd/linger/ada", "", false),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            assert_eq!(removes_ipc(root.path(), 1000), expected, "{path:?}: {text}");
            assert!(!removes_ipc(root.path(), 0));
        }
    }
}
