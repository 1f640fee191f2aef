//! The other tests again, on libfabric's real efa provider over cards in software.

use fabtrace_driver::Net;
use soft_efa::{Model, Seen};
use support::{Efa, Libfabric, Program, limit};

/// Those that name their own libfabric, or need none, are left out.
const OTHERS: [&str; 6] = [
    "--skip",
    "efa::",
    "--skip",
    "libfabric_1_and_2",
    "--skip",
    "only_the_tables",
];

fn conform(model: Model, libfabric: Libfabric) -> Option<Seen> {
    let efa = Efa::start(model, libfabric)?;
    efa.rerun(&OTHERS, &[("TEST_MAX_SIZE", "64M")]);
    let seen = efa.seen();
    assert!(seen.reordered > 0, "{seen:?}");
    Some(seen)
}

#[test]
fn on_a_p5_whose_send_queues_fill() {
    let seen = conform(Efa::P5, Libfabric::Second);
    assert!(
        seen.is_none_or(|seen| seen.full_send_queues > 0),
        "{seen:?}"
    );
}

#[test]
fn on_a_p5_without_unsolicited_writes() {
    conform(Efa::P5_SOLICITED, Libfabric::Second);
}

#[test]
fn on_a_p4d_whose_receive_queues_empty() {
    let seen = conform(Efa::P4D, Libfabric::Second);
    assert!(
        seen.is_none_or(|seen| seen.missing_receives > 0),
        "{seen:?}"
    );
}

#[test]
fn on_a_p5_under_the_systems_libfabric() {
    conform(Efa::P5, Libfabric::System);
}

#[test]
fn on_a_p4d_under_the_systems_libfabric() {
    conform(Efa::P4D, Libfabric::System);
}

/// Three physical devices, whose lists of parts show what is listed.
#[test]
fn fusing_loses_no_device_and_starts_over_after_the_last_communicator() {
    let program = Program::new(|rank| {
        let listed = |net: &Net| {
            let parts = |device| net.properties(device).unwrap().parts.unwrap();
            Vec::from_iter((3..net.devices().unwrap()).map(parts))
        };
        let plugin = rank.plugin();
        // NCCL 2.24 to 2.26 ask for lone devices too, and then use only what is new.
        for (id, asked) in (0..).zip([[&[0][..], &[1, 2]], [&[0, 1], &[2]], [&[0, 1], &[2]]]) {
            let net = plugin.init(id).unwrap();
            assert_eq!(net.devices().unwrap(), 3);
            asked.iter().for_each(|it| _ = net.make_device(it).unwrap());
            let mut new = listed(&net);
            new.sort();
            assert_eq!(new, asked);
            let fused = net.make_device(&[0, 1]).unwrap();
            assert_eq!(net.properties(fused).unwrap().name, "efa0+efa1");
            drop(net.pair(fused, limit()).unwrap());
            net.finalize().unwrap();
        }
    });
    let three = Model {
        cards: 3,
        ..Efa::P5
    };
    if let Some(efa) = Efa::start(three, Libfabric::Second) {
        efa.place(program.job(1)).run();
    }
}
