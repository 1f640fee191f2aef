//! The symbols and the seven versions of the table.

use std::process::Command;

use fabtrace_driver::{MAX_GROUP, NcclResult, Plugin, VERSIONS, log};
use nccl_abi::net::PTR_HOST;
use nccl_abi::{LogLevel, properties};
use support::{Child, Program};

use crate::script::Script;

#[test]
fn only_the_tables_are_exported() {
    let Some(nm) = support::program("nm") else {
        return;
    };
    let mut nm = Command::new(nm);
    nm.args(["--dynamic", "--defined-only", "--just-symbols"])
        .arg(support::library());
    let listing = Child::run(&mut nm).success().stdout;
    let mut exported: Vec<_> = listing.lines().collect();
    let nets = (6..=12).map(|version| format!("ncclNetPlugin_v{version}"));
    let mut promised: Vec<_> = nets
        .chain((4..=8).map(|version| format!("ncclProfiler_v{version}")))
        .collect();
    exported.sort_unstable();
    promised.sort_unstable();
    assert_eq!(exported, promised);
}

#[test]
fn every_version_sends_and_receives() {
    let program = Program::new(|rank| {
        let net = rank.net();
        rank.put(
            &format!("version.{}", rank.index()),
            net.plugin().version().to_string(),
        );
        Script::mixed(0, 16).play(rank, &net, "mixed");
        net.finalize().unwrap();
    });
    // Each version is a sender once and a receiver once, so a job may also mix releases of NCCL.
    for (sender, receiver) in VERSIONS.zip(VERSIONS.cycle().skip(3)) {
        let mut job = program.job(2).version(0, sender).version(1, receiver).run();
        assert_eq!(job.get("version.0"), sender.to_string().as_bytes());
        assert_eq!(job.get("version.1"), receiver.to_string().as_bytes());
    }
}

#[test]
fn every_version_describes_the_same_device() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let newest = net.properties(0).unwrap();
        assert!(!newest.name.is_empty() && newest.speed > 0 && newest.max_comms >= 1024);
        assert!(newest.latency >= 0.0 && newest.ptr_support & PTR_HOST != 0);
        assert_eq!(newest.max_recvs, MAX_GROUP as i32);
        assert_eq!(newest.net_device_type, Some(properties::DEVICE_HOST));
        assert_eq!(newest.parts, Some(vec![0]));
        for limit in [newest.max_p2p_bytes, newest.max_coll_bytes] {
            assert!((1 << 30..=1 << 40).contains(&limit.unwrap()), "{newest:?}");
        }
        assert!(newest.max_multi_request_size >= Some(1));
        assert_eq!(
            [newest.rail_id, newest.plane_id],
            [Some(properties::ID_UNDEFINED); 2]
        );

        for version in VERSIONS {
            let plugin = Plugin::open_version(support::library(), version).unwrap();
            let net = plugin.init(version.into()).unwrap();
            assert_eq!(plugin.name(), "fabtrace");
            let mut expected = newest.clone();
            expected.net_device_type.take_if(|_| version < 7);
            expected.reg_is_global.take_if(|_| version < 8);
            expected.force_flush.take_if(|_| version < 9);
            expected.parts.take_if(|_| version < 9);
            expected.max_p2p_bytes.take_if(|_| version < 9);
            expected.max_coll_bytes.take_if(|_| version < 9);
            expected.max_multi_request_size.take_if(|_| version < 11);
            expected.rail_id.take_if(|_| version < 12);
            expected.plane_id.take_if(|_| version < 12);
            assert_eq!(net.properties(0).unwrap(), expected, "v{version}");

            for absent in [-1, net.devices().unwrap()] {
                let error = net.properties(absent).unwrap_err();
                assert_eq!(
                    error.code(),
                    Some(NcclResult::INVALID_ARGUMENT),
                    "v{version}"
                );
            }
        }
    });
    program.job(1).run();
}

#[test]
fn a_device_fuses_alone_into_itself_and_never_with_itself() {
    let program = Program::new(|_| {
        for version in VERSIONS.filter(|&version| version >= 9) {
            let plugin = Plugin::open_version(support::library(), version).unwrap();
            let net = plugin.init(version.into()).unwrap();
            let devices = net.devices().unwrap();
            assert_eq!(net.make_device(&[0]).unwrap(), 0, "v{version}");
            for parts in [&[][..], &[0, 0], &[-1], &[0, devices]] {
                let code = net.make_device(parts).unwrap_err().code();
                assert_eq!(code, Some(NcclResult::INVALID_ARGUMENT), "{parts:?}");
            }
            assert_eq!(net.devices().unwrap(), devices);
        }
    });
    program.job(1).run();
}

#[test]
fn init_reports_through_nccls_logger() {
    let program = Program::new(|rank| {
        let name = rank.net().properties(0).unwrap().name;
        let lines = log::lines();
        let names_it = |line: &log::Line| line.level == LogLevel::INFO && line.text.contains(&name);
        assert!(
            lines.iter().any(names_it),
            "no line names {name}: {lines:#?}"
        );
        // A `%` in a message must not reach the logger as a format.
        let warnings = log::warnings();
        assert!(
            warnings.iter().any(|warning| warning.contains("%s%n%s")),
            "{warnings:#?}"
        );
    });
    program.job(1).env("FABTRACE_LOG_FORMAT", "%s%n%s").run();
}
