//! Forked children, such as the workers of a data loader.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, thread};

use fabtrace_driver::{NcclResult, Table};
use rustix::process::{Pid, WaitOptions, waitpid};
use support::{Program, recv_checked, send_filled, wait_for};

use crate::common::*;
use crate::records::assert_sends;

/// Runs `body` in a child, which then exits in full, with handlers and destructors.
fn fork(body: impl FnOnce()) -> Pid {
    // SAFETY: the child uses only the allocator, which the C library keeps usable.
    match unsafe { libc::fork() } {
        0 => {
            let failed = catch_unwind(AssertUnwindSafe(body)).is_err();
            // SAFETY: as above.
            unsafe { libc::exit(failed.into()) }
        }
        pid => Pid::from_raw(pid).unwrap(),
    }
}

/// What this process has a descriptor for.
fn descriptors() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    entries.filter_map(|entry| fs::read_link(entry.path()).ok())
}

/// Those of them that are the sinks' files or folders.
fn sink_files() -> Vec<PathBuf> {
    let folders = ["out", "run"].map(|folder| fs::canonicalize(folder).unwrap());
    let is_ours = |path: &PathBuf| folders.iter().any(|folder| path.starts_with(folder));
    descriptors().filter(is_ours).collect()
}

/// Those of them that are TCP sockets.
fn tcp_sockets() -> Vec<String> {
    let held = BTreeSet::from_iter(descriptors().map(|target| target.display().to_string()));
    let is_held = |line: &&str| {
        let inode = line.split_whitespace().nth(9).unwrap();
        held.contains(&format!("socket:[{inode}]"))
    };
    let table = fs::read_to_string("/proc/self/net/tcp").unwrap();
    table.lines().filter(is_held).map(str::to_owned).collect()
}

#[test]
fn children_end_well_hold_no_port_or_file_and_leave_the_records_alone() {
    let program = Program::new(|rank| {
        let net = rank.net();
        if rank.index() == 1 {
            let received = receive_all(&mut rank.accept(&net, "stream"), LARGE).unwrap();
            return rank.put("sends", (received + 1).to_le_bytes());
        }
        let (mut sender, over) = (rank.connect(&net, "stream"), AtomicBool::new(false));
        let files = || ["out", "run"].map(|folder| fs::read_dir(folder).unwrap().count());
        let before = files();
        // The lifelines' port and the provider's, a connection of each, and Prometheus.
        assert!(tcp_sockets().len() >= 5);
        // The log, the trace, the scrape target, the live file and its folder.
        assert!(sink_files().len() >= 5);
        let Table::V12(table) = net.plugin().table() else {
            unreachable!("ranks take the newest table");
        };
        thread::scope(|scope| {
            scope.spawn(|| send_while(&mut sender, LARGE, |_| !over.load(Relaxed)).unwrap());
            let outcomes = Vec::from_iter((0..20).map(|_| {
                let child = fork(|| {
                    assert_eq!(tcp_sockets(), [""; 0]);
                    assert_eq!(sink_files(), Vec::<PathBuf>::new());
                    // SAFETY: the pointer is to a local.
                    let refused = unsafe { table.devices.unwrap()(&mut 0) };
                    assert_eq!(refused, NcclResult::INVALID_USAGE);
                });
                let ended = || waitpid(Some(child), WaitOptions::NOHANG).unwrap();
                wait_for("a child to end", ended).1.exit_status()
            }));
            over.store(true, Relaxed);
            assert_eq!(outcomes, [Some(0); 20]);
        });
        send_end(&mut sender);
        assert_eq!(files(), before);
    });
    on_each_libfabric(&program, 2, |job| {
        let mut job = job.run();
        let sends = u64::from_le_bytes(job.get("sends").try_into().unwrap());
        assert_sends(&job, sends);
    });
}

#[test]
fn a_child_does_not_hide_its_parents_death() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (mut sender, mut receiver) = rank.ring(&net);
        send_filled(&mut sender, SMALL, 0);
        recv_checked(&mut receiver, SMALL, 0);
        if rank.index() == 1 {
            fork(|| {
                rank.put("forked", []);
                rank.get("noticed");
                rank.put("child outlived it", []);
            });
            rank.get("the end, which never comes");
        }
        assert_remote(receive_all(&mut receiver, SMALL));
        assert!(since(&rank.get("killed")) < promptly());
        rank.put("noticed", []);
        rank.get("child outlived it");
    });
    on_each_libfabric(&program, 2, |job| {
        let mut job = job.start();
        job.get("forked");
        kill(&mut job, 1);
        survives(&mut job);
    });
}
