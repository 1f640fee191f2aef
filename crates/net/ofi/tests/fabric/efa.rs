//! libfabric's real efa provider, over cards in software.

use fabtrace_fabric::{Access, Write};
use fabtrace_ofi::Survey;
use soft_efa::Model;
use support::{Efa, Libfabric, Program};

use crate::pair::Pair;
use crate::{network, settings};

#[test]
fn efa_direct_is_taken_only_where_its_writes_carry_immediate_data() {
    let program = Program::new(|rank| {
        let survey = Survey::take(&settings());
        let passed_over = survey.passed_over.iter();
        let why = passed_over.filter(|other| other.provider == "efa-direct");
        let why = String::from_iter(why.map(|other| &*other.reason));
        let told = format!("{}: {why}", survey.devices[0].device.provider);
        assert_eq!(told, rank.argument::<String>());
        assert!(network().open(0, None).unwrap().caps().immediate);
    });
    let hobbled = "efa: its writes carry no immediate data here, so efa is preferred";
    for (model, switch, told) in [
        (Efa::P5, "", "efa-direct: "),
        (Efa::P5, "0", hobbled),
        (Efa::P5, "off", hobbled),
        (Efa::P5_SOLICITED, "", hobbled),
        (Efa::P4D, "", "efa: "),
    ] {
        let Some(efa) = Efa::start(model, Libfabric::Second) else {
            return;
        };
        let job = efa.place(program.job(1)).argument(told);
        match switch {
            "" => job.run(),
            _ => job.env("FI_EFA_USE_UNSOLICITED_WRITE_RECV", switch).run(),
        };
    }
}

#[test]
fn a_packet_does_not_wait_behind_writes() {
    const WRITES: u64 = 32;
    const SIZE: usize = 8 << 20;
    let program = Program::new(|_| {
        let mut pair = Pair::new(&mut *network());
        let route = pair.a.routes[0];
        let (source, region) = pair.a.lend(SIZE, 1, Access::Source);
        let (room, theirs) = pair.b.lend(SIZE, 0, Access::Target);
        let write = Write {
            source,
            region,
            target: pair.b.fabric.prepare_target(theirs, 0, room.address()),
            immediate: None,
        };
        let write_and_send = |pair: &mut Pair, writes| {
            (0..writes).for_each(|token| pair.post(|it| it.post_write(route, write, token)));
            pair.exchange(route, b"urgent");
            let is_open = |&token: &u64| pair.a.done(token).is_none();
            let open = Vec::from_iter((0..writes).filter(is_open));
            for &token in &open {
                pair.until(|a, _| a.done(token)).1.unwrap();
            }
            open.len() as u64
        };
        // The first transfers wait for a handshake.
        write_and_send(&mut pair, 1);
        let overtaken = write_and_send(&mut pair, WRITES);
        // In one queue it could pass only the last write's last pieces.
        assert!(overtaken > 1, "{overtaken}");
    });
    for unsolicited in [true, false] {
        let model = Model {
            unsolicited,
            ..Model::P5
        };
        if let Some(efa) = Efa::start(model, Libfabric::Second) {
            efa.place(program.job(1)).run();
        }
    }
}
