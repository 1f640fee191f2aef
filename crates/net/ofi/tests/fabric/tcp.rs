//! The tcp providers, and what they would do to the process if left to themselves.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::{env, fs, io};

use fabtrace_fabric::{Access, Address, Completion};
use support::{Job, Program};

use crate::pair::{Pair, contents};
use crate::{contract, network, settings};

/// Runs one rank on the system's libfabric, and one on libfabric 2.
fn on_both_series(program: &Program, prepare: impl Fn(Job) -> Job) {
    prepare(program.job(1)).run();
    if let Some(folder) = support::libfabric2() {
        prepare(program.job(1)).env("LD_LIBRARY_PATH", folder).run();
    }
}

fn socket_address(address: &Address) -> SocketAddr {
    ([127, 0, 0, 1], u16::from_be_bytes([address[2], address[3]])).into()
}

#[test]
fn the_native_endpoint_is_taken_unless_rxm_is_named() {
    let program = Program::new(|rank| {
        let mut network = network();
        let [device] = network.devices() else {
            panic!("{:?}", network.devices())
        };
        assert_eq!(
            (&*device.name, device.rails.len(), device.cuda),
            ("lo", 2, false)
        );
        let native = !device.provider.contains("rxm");
        assert_eq!(native, rank.argument::<bool>());
        assert_eq!(network.open(0, None).unwrap().caps().port_per_peer, native);
        contract::check(&mut *network);
    });
    for (provider, native) in [("", true), ("tcp", true), ("tcp;ofi_rxm", false)] {
        on_both_series(&program, |job| {
            let job = job
                .env("FI_NET_IFACE", "")
                .env("FABTRACE_FORCE_NUM_RAILS", "2");
            if provider.is_empty() {
                job
            } else {
                job.env("FI_PROVIDER", provider)
            }
            .argument(native)
        });
    }
}

#[test]
fn signal_handlers_threads_and_the_environment_are_as_they_were() {
    let program = Program::new(|_| {
        let snapshot = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let wanted = |line: &&str| {
                ["SigCgt", "SigIgn", "Threads"]
                    .iter()
                    .any(|key| line.starts_with(key))
            };
            let status: Vec<_> = status.lines().filter(wanted).map(str::to_owned).collect();
            (status, env::vars_os().collect::<BTreeMap<_, _>>())
        };
        let before = snapshot();
        let mut pair = Pair::new(&mut *network());
        pair.exchange(pair.a.routes[0], b"hello");
        assert_eq!(snapshot(), before);
    });
    on_both_series(&program, |job| job);
}

#[test]
fn a_forked_child_holds_none_of_the_providers_sockets() {
    let program = Program::new(|_| {
        let mut pair = Pair::new(&mut *network());
        pair.exchange(pair.a.routes[0], b"before");
        let hosts_own = TcpListener::bind("127.0.0.1:0").unwrap();
        let tcp_sockets = || {
            let table = fs::read_to_string("/proc/self/net/tcp").unwrap();
            let inodes = table
                .lines()
                .filter_map(|line| line.split_whitespace().nth(9));
            let names: Vec<_> = inodes.map(|inode| format!("socket:[{inode}]")).collect();
            let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
            let targets = open.filter_map(|fd| fs::read_link(fd.path()).ok());
            targets
                .filter(|target| names.iter().any(|name| target.as_os_str() == &**name))
                .count()
        };
        // Two listeners, the two ends of a connection, and the host's own.
        support::wait_until("the kernel lists five sockets", || tcp_sockets() == 5);

        let mut status = 0;
        // SAFETY: the only other thread is the harness's, which waits and holds no lock.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(
                    tcp_sockets() > 1 || hosts_own.local_addr().is_err(),
                )),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
        pair.exchange(pair.a.routes[0], b"after");
    });
    on_both_series(&program, |job| job);
}

#[test]
fn closing_a_port_stops_a_write_that_is_half_done() {
    let program = Program::new(|_| {
        let mut pair = Pair::new(&mut *network());
        let (source, region) = pair.a.lend(64 << 20, 1, Access::Source);
        let (room, theirs) = pair.b.lend(source.len(), 0, Access::Target);
        let (route, target) = (
            pair.a.routes[0],
            pair.b.fabric.prepare_target(theirs, 0, room.address()),
        );
        pair.write(route, (source, region), target, None);
        pair.until(|_, _| (contents(room.part(room.address(), 1).unwrap()) == [1]).then_some(()));

        pair.b.fabric.close_port(pair.b.port, &mut pair.b.seen);
        let at_close = contents(room);
        assert_eq!(at_close.last(), Some(&0));
        assert!(pair.until(|a, _| a.done(1)).1.is_err());
        assert!(contents(room) == at_close);
    });
    on_both_series(&program, |job| job);
}

#[test]
fn closing_a_port_drops_a_connection_that_has_not_spoken_yet() {
    let program = Program::new(|_| {
        let mut pair = Pair::new(&mut *network());
        let address = socket_address(&pair.b.fabric.address(pair.b.port, 0));
        let mut silent = TcpStream::connect(address).unwrap();
        (0..10).for_each(|_| pair.poll());
        pair.b.fabric.close_port(pair.b.port, &mut pair.b.seen);

        silent.set_read_timeout(Some(support::limit())).unwrap();
        assert_eq!(io::copy(&mut silent, &mut io::sink()).unwrap(), 0);
        let _ = silent.write_all(&[0; 64]);
        (0..10).for_each(|_| pair.poll());
    });
    on_both_series(&program, |job| job.env("MALLOC_PERTURB_", "165"));
}

#[test]
fn a_key_is_dead_once_deregistered() {
    let program = Program::new(|_| {
        let mut pair = Pair::new(&mut *network());
        let (source, region) = pair.a.lend(8, 1, Access::Source);
        let (room, theirs) = pair.b.lend(8, 0, Access::Target);
        let (route, target) = (
            pair.a.routes[0],
            pair.b.fabric.prepare_target(theirs, 0, room.address()),
        );
        pair.b.fabric.deregister(theirs);
        pair.b.fabric.register(room, Access::Target, None).unwrap();
        pair.write(route, (source, region), target, None);
        assert!(pair.until(|a, _| a.done(1)).1.is_err());
        assert_eq!(contents(room), [0; 8]);
    });
    on_both_series(&program, |job| job);
}

#[test]
fn with_the_required_variables_sends_that_are_done_need_no_more_polling() {
    let program = Program::new(|rank| {
        let supplied = fabtrace_ofi::required_env(&settings()).unwrap();
        if !rank.argument::<bool>() {
            let (name, value) = &supplied[0];
            // libfabric 1.17's provider is `net`, which is given only the first.
            let for_tcp = [("FI_TCP_MAX_RX_SIZE", "256".into())];
            let others = &for_tcp[..usize::from(name.starts_with("FI_TCP_"))];
            assert_eq!(supplied[1..], *others);
            return assert!(name.ends_with("_STAGING_SBUF_SIZE") && value == "0");
        }
        assert_eq!(supplied, []);
        let mut pair = Pair::new(&mut *network());
        pair.exchange(pair.a.routes[0], b"connected");
        let Pair { a, b } = &mut pair;

        // Fills the socket: the first send that is not done at once has met it full.
        let mut packet = Some(a.packet(&[0; 1000]));
        let mut done = 0;
        while let Some(free) = packet.take() {
            a.fabric.post_send(a.routes[0], free, 1000, 1).unwrap();
            a.fabric.poll(&mut a.seen);
            packet = a.done(1).and_then(|(packet, _)| packet);
            done += usize::from(packet.is_some());
        }

        let mut free = b.fabric.packets(64, 1000).unwrap();
        support::wait_until("every send that was done has arrived", || {
            loop {
                free.drain(..)
                    .for_each(|packet| b.fabric.post_recv(b.port, 0, packet, 2).unwrap());
                b.fabric.poll(&mut b.seen);
                for seen in b.seen.drain(..) {
                    let Completion::Done {
                        packet,
                        result: Ok(1000),
                        ..
                    } = seen
                    else {
                        panic!("{seen:?}")
                    };
                    free.extend(packet);
                    done -= 1;
                }
                if free.is_empty() {
                    return done == 0;
                }
            }
        });
    });
    on_both_series(&program, |job| job.argument(false));
    on_both_series(&program, |job| {
        job.env("FI_NET_STAGING_SBUF_SIZE", "0")
            .env("FI_TCP_STAGING_SBUF_SIZE", "0")
            .env("FI_TCP_MAX_RX_SIZE", "256")
            .argument(true)
    });
}
