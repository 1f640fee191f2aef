//! The paths that only RDMA cards and GPUs take, on stand-ins.

use std::os::fd::AsRawFd;

use fabtrace_fabric::{Access, Buffer, DmaBuf, Location};
use fabtrace_ofi::Survey;
use support::Program;

use crate::pair::{Pair, contents};
use crate::stand_in::{calls, host};
use crate::{contract, network, settings};

const SAFE: (&str, &str) = ("NCCL_PROTO", "^LL128");

/// 100 bytes that start 8 bytes into a page, as GPU memory and as the host memory that they are.
fn gpu_buffer() -> (Buffer, Buffer) {
    let memory = vec![0u8; 3 * 4096].leak();
    let offset = memory.as_ptr().align_offset(4096) + 8;
    let start = memory[offset..].as_mut_ptr();
    // SAFETY: the memory is leaked, and only the fabric and `contents` touch it.
    [Location::Cuda, Location::Host]
        .map(|location| unsafe { Buffer::new(start, 100, location) })
        .into()
}

#[test]
fn each_provider_keeps_the_contract_under_its_own_modes() {
    let program = Program::new(|rank| {
        let mut network = network();
        let caps = network.open(0, None).unwrap().caps();
        assert!(!caps.port_per_peer);
        let seen = format!(
            "{} {} {}",
            caps.immediate,
            caps.passive_target,
            caps.max_packet.min(99_999)
        );
        assert_eq!(seen, rank.argument::<String>());
        contract::check(&mut *network);
    });
    for (provider, traits, immediate_passive_packet) in [
        ("efa-direct", "in-order short-sends", "true true 8928"),
        ("efa-direct", "rx-cq-data", "false false 8192"),
        ("efa", "in-order", "true false 99999"),
        ("cxi", "endpoint-bound", "false false 99999"),
        ("verbs;ofi_rxm", "old-release", "true false 16384"),
        ("novel", "", "false false 99999"),
    ] {
        let job = host(&program, provider, traits)
            .env(SAFE.0, SAFE.1)
            .env("FABTRACE_FORCE_NUM_RAILS", "2");
        job.argument(immediate_passive_packet).run();
    }
}

#[test]
fn gpu_memory_is_registered_by_handle_on_every_rail_and_flushed() {
    let program = Program::new(|_| {
        let mut pair = Pair::new(&mut *network());
        let (gpu, view) = gpu_buffer();
        let theirs = pair.a.fabric.register(gpu, Access::Target, None).unwrap();
        // The buffer is on ordinal 1, whose handle is 701.
        assert_eq!(
            calls(),
            vec![format!("register {:#x}+100 on 701 by address", gpu.address()); 2]
        );

        for rail in 0..2 {
            let route = pair
                .a
                .route(rail, &pair.a.fabric.address(pair.a.port, rail));
            let (source, region) = pair.a.lend(100, 1 + rail, Access::Source);
            let target = pair.a.fabric.prepare_target(theirs, rail, gpu.address());
            pair.write(route, (source, region), target, None);
            pair.until(|a, _| a.done(1)).1.unwrap();
            pair.post(|fabric| fabric.post_flush(route, target, 2));
            pair.until(|a, _| a.done(2)).1.unwrap();
            assert_eq!(contents(view), contents(source));
        }
    });
    for (provider, traits) in [("efa", ""), ("cxi", "endpoint-bound")] {
        host(&program, provider, traits)
            .env(SAFE.0, SAFE.1)
            .env("FABTRACE_FORCE_NUM_RAILS", "2")
            .run();
    }
}

#[test]
fn gpu_memory_is_named_in_whichever_way_the_host_takes() {
    let program = Program::new(|rank| {
        let mut fabric = network().open(0, None).unwrap();
        let (gpu, _) = gpu_buffer();
        let file = std::fs::File::open("/dev/null").unwrap();
        let ways = [
            Some(DmaBuf {
                fd: file.as_raw_fd(),
                offset: 8,
            }),
            None,
        ]
        .map(|dmabuf| {
            if let Err(error) = fabric.register(gpu, Access::Source, dmabuf) {
                return error.detail.matches("Bad address").count().to_string() + " refusals";
            }
            let exported = format!("export {:#x}", gpu.address() - 8);
            let registered = format!("register {:#x}+100 on 701 by ", gpu.address());
            calls()
                .join(" ")
                .replace(&exported, "own")
                .replace(&registered, "")
        });
        assert_eq!(ways.join(", "), rank.argument::<String>());
    });
    for (traits, given_a_dmabuf_and_not) in [
        ("", "dmabuf, address"),
        ("old-release", "address, address"),
        ("nic-lacks-dmabuf", "address, address"),
        ("no-peer-memory", "dmabuf, own dmabuf"),
        ("no-peer-memory nic-lacks-dmabuf", "2 refusals, 2 refusals"),
    ] {
        host(&program, "verbs;ofi_rxm", traits)
            .env(SAFE.0, SAFE.1)
            .argument(given_a_dmabuf_and_not)
            .run();
    }
}

#[test]
fn gpu_memory_is_offered_only_where_it_is_safe_and_the_reason_is_given() {
    let program = Program::new(|rank| {
        let survey = Survey::take(&settings());
        let told = match (survey.error, survey.devices.first()) {
            (None, Some(first)) => {
                let (cuda, dmabuf) = (first.device.cuda, first.device.dmabuf);
                let warned = survey
                    .warnings
                    .iter()
                    .any(|line| line.contains("NCCL_PROTO=^LL128"));
                format!("{cuda} {dmabuf} {warned}: {}", survey.gpu_memory.unwrap())
            }
            (error, _) => format!("refused: {}", error.unwrap()),
        };
        let expected: String = rank.argument();
        let (start, reason) = expected.split_once(':').unwrap();
        assert!(told.starts_with(start) && told.contains(reason), "{told}");
    });
    for (traits, protocols, cuda_dmabuf_warned) in [
        ("in-order", "", "true true false:by dmabuf or by address"),
        ("", "simple", "true true false:by dmabuf or by address"),
        ("", "", "false false true:LL128"),
        ("host-only", "^LL", "refused:set NCCL_PROTO=^LL128"),
        (
            "in-order gpu-lacks-dmabuf",
            "",
            "true false false:driver does not support",
        ),
        (
            "in-order gpu-lacks-rdma",
            "",
            "false false false:GPUDirect RDMA",
        ),
        (
            "in-order host-only",
            "",
            "false false false:efa offers no GPU memory",
        ),
        (
            "in-order calls-cuda",
            "",
            "false false false:without CUDA calls",
        ),
        (
            "old-release",
            "simple",
            "false false false:without CUDA calls",
        ),
        (
            "incomplete-driver",
            "",
            "false false false:has no cuPointerGetAttribute",
        ),
    ] {
        host(&program, "efa", traits)
            .env("NCCL_PROTO", protocols)
            .argument(cuda_dmabuf_warned)
            .run();
    }
}

#[test]
fn only_variables_that_are_unset_are_supplied() {
    let program = Program::new(|rank| {
        let mut supplied = fabtrace_ofi::required_env(&settings()).unwrap();
        // Whether this one is needed depends on the kernel under the test.
        supplied.retain(|(name, _)| *name != "FI_EFA_FORK_SAFE");
        let supplied = supplied
            .iter()
            .map(|(name, value)| format!("{name}={};", value.display()));
        assert_eq!(supplied.collect::<String>(), rank.argument::<String>());
        let warned = Survey::take(&settings())
            .warnings
            .concat()
            .contains("FI_MR_CACHE_MAX_COUNT=0");
        assert_eq!(warned, std::env::var_os("FI_MR_CACHE_MAX_COUNT").is_none());
    });
    host(&program, "efa", "")
        .argument("FI_MR_CACHE_MAX_COUNT=0;NCCL_PROTO=^LL128;")
        .run();
    host(&program, "efa", "in-order")
        .argument("FI_MR_CACHE_MAX_COUNT=0;")
        .run();
    host(&program, "efa", "")
        .env("FI_MR_CACHE_MAX_COUNT", "9")
        .env("NCCL_PROTO", "LL")
        .argument("")
        .run();
}

#[test]
fn devices_merge_once_and_within_four_rails() {
    let program = Program::new(|_| {
        let mut network = network();
        assert_eq!(network.merge(&[3]), Ok(3));
        assert_eq!(
            [network.merge(&[1, 3]), network.merge(&[1, 3])],
            [Ok(5), Ok(5)]
        );
        let [.., one, _, three, _, merged] = network.devices() else {
            unreachable!()
        };
        assert_eq!(
            (&*merged.name, &*merged.merged),
            ("card1+card3", &[1, 3][..])
        );
        assert_eq!(merged.speed_mbps, one.speed_mbps + three.speed_mbps);
        assert_ne!(one.guid, three.guid);
        for wrong in [&[][..], &[0, 0], &[0, 5], &[0, 6], &[0, 1, 2, 3, 4]] {
            assert!(network.merge(wrong).is_err(), "{wrong:?}");
        }
        assert_eq!(network.devices().len(), 6);

        // DSCP 46 is expedited forwarding, and 0x201 is FI_TC_LOW_LATENCY.
        assert_eq!(network.open(5, Some(46 << 2)).unwrap().caps().rails, 2);
        assert_eq!(calls(), ["class 0x201"; 2]);
    });
    host(&program, "efa", "in-order").run();
}
