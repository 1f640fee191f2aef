//! The registration cache.

use fabtrace_driver::Memory;
use support::{Program, done, irecv, pattern, recv_checked, send_filled};

use crate::events::{logged, logging};
use crate::script::KIB;

const SIZE: usize = 256 * KIB;

#[test]
fn a_covered_range_shares_a_registration_and_outlives_it() {
    let program = Program::new(|rank| {
        let net = rank.net();
        let (inner, overlapping) = (100..SIZE / 2, SIZE - 100..SIZE + 20 * KIB);
        if rank.index() == 0 {
            let [mut first, mut second] = ["first", "second"].map(|name| rank.connect(&net, name));
            send_filled(&mut second, inner.len(), 1);
            return send_filled(&mut first, overlapping.len(), 2);
        }
        let [mut first, mut second] = ["first", "second"].map(|name| rank.accept(&net, name));
        let mut memory = Memory::new(2 * SIZE).unwrap();
        let whole = first.register(memory.clone(), 0..SIZE).unwrap();
        let again = first.register(memory.clone(), 0..SIZE).unwrap();
        let inside = second.register(memory.clone(), inner.clone()).unwrap();
        let across = first.register(memory.clone(), overlapping.clone()).unwrap();
        whole.deregister().unwrap();
        again.deregister().unwrap();

        done(irecv(&mut second, &[inside.all()]));
        done(irecv(&mut first, &[across.all()]));
        inside.deregister().unwrap();
        across.deregister().unwrap();
        // Once nothing holds it, the pages might be others: it must be registered anew.
        first
            .register(memory.clone(), 0..SIZE)
            .unwrap()
            .deregister()
            .unwrap();
        pattern::check(&memory.bytes_mut()[inner], 1);
        pattern::check(&memory.bytes_mut()[overlapping], 2);
    });
    for (disable, hits) in [
        ("off", [false, true, true, false, false]),
        ("on", [false; 5]),
    ] {
        let job = logging(program.job(2), "register").env("FABTRACE_MR_CACHE_DISABLE", disable);
        let job = job.rank_env(0, "FABTRACE_SINKS", "none").run();
        let registrations = logged(&job, "register");
        let cached: Vec<_> = registrations
            .iter()
            .map(|event| event["cached"] == true)
            .collect();
        assert_eq!(cached, hits);
    }
}

#[test]
fn new_pages_at_an_old_address_get_the_data() {
    let program = Program::new(|rank| {
        let (mut sender, mut receiver) = rank.ring(&rank.net());
        // Each buffer is unmapped before the next is mapped, so the kernel reuses its address.
        for seed in 0..50 {
            match rank.index() {
                0 => send_filled(&mut sender, SIZE, seed),
                _ => recv_checked(&mut receiver, SIZE, seed),
            }
        }
    });
    program.job(2).run();
}
