//! The paths that only RDMA cards and GPUs take, on stand-ins.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::AsRawFd;

use fabtrace_fabric::{Access, Buffer, DmaBuf, Location};
use fabtrace_ofi::Survey;
use support::Program;

use crate::pair::{Pair, contents};
use crate::stand_in::{calls, host};
use crate::{contract, network, settings};

const SAFE: (&str, &str) = ("NCCL_PROTO", "^LL128");
const VERBS: &str = "verbs;ofi_rxm";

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
        assert!(!caps.port_per_peer && caps.renews_endpoints);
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
    for (provider, traits, given_a_dmabuf_and_not) in [
        (VERBS, "", "dmabuf, address"),
        (VERBS, "old-release", "address, address"),
        (VERBS, "nic-lacks-dmabuf", "address, address"),
        (VERBS, "no-peer-memory", "dmabuf, own dmabuf"),
        (
            VERBS,
            "no-peer-memory nic-lacks-dmabuf",
            "2 refusals, 2 refusals",
        ),
        ("cxi", "endpoint-bound", "address, address"),
        ("cxi", "endpoint-bound new-release", "dmabuf, address"),
    ] {
        host(&program, provider, traits)
            .env(SAFE.0, SAFE.1)
            .argument(given_a_dmabuf_and_not)
            .run();
    }
}

#[test]
fn a_renewed_endpoint_gets_gpu_memory_by_the_dmabuf_that_its_caller_has_closed() {
    let program = Program::new(|_| {
        let mut fabric = network().open(0, None).unwrap();
        let (port, (gpu, _)) = (fabric.open_port().unwrap(), gpu_buffer());
        let file = std::fs::File::open("/dev/null").unwrap();
        let (fd, offset) = (file.as_raw_fd(), 8);
        (fabric.register(gpu, Access::Source, Some(DmaBuf { fd, offset }))).unwrap();
        drop((file, calls()));
        fabric.renew_endpoint(port, 1, &mut Vec::new()).unwrap();
        let again = format!("register {:#x}+100 on 701 by dmabuf", gpu.address());
        assert_eq!(calls(), [again]);
    });
    host(&program, "cxi", "endpoint-bound new-release no-peer-memory")
        .env(SAFE.0, SAFE.1)
        .env("FABTRACE_FORCE_NUM_RAILS", "2")
        .run();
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
    host(&program, "efa-direct", "")
        .argument("FI_MR_CACHE_MAX_COUNT=0;NCCL_PROTO=^LL128;")
        .run();
    host(&program, "efa", "in-order")
        .argument("FI_MR_CACHE_MAX_COUNT=0;FI_EFA_RX_COPY_UNEXP=0;")
        .run();
    host(&program, "efa-direct", "")
        .env("FI_MR_CACHE_MAX_COUNT", "9")
        .env("NCCL_PROTO", "LL")
        .argument("")
        .run();
}

#[test]
fn with_what_is_supplied_cxi_pins_memory_once_and_closes_it_to_peers() {
    let program = Program::new(|rank| {
        let supplied = fabtrace_ofi::required_env(&settings()).unwrap();
        let word = |(name, value): (_, OsString)| format!("{name}={} ", value.display());
        rank.put(
            "supplied",
            String::from_iter(supplied.into_iter().map(word)),
        );
        contract::check(&mut *network());
        rank.put("calls", String::from_iter(BTreeSet::from_iter(calls())));
    });
    let run = |variables: &str| {
        let job = host(&program, "cxi", "endpoint-bound caches").env(SAFE.0, SAFE.1);
        let variables = variables.split(' ').filter_map(|word| word.split_once('='));
        let mut job = (variables.fold(job, |job, (name, value)| job.env(name, value))).run();
        ["supplied", "calls"].map(|key| String::from_utf8(job.get(key)).unwrap())
    };
    let [supplied, unaided] = run("");
    assert_eq!(unaided, "a closed region stays open to peers");
    assert_eq!(run("FI_MR_CACHE_MAX_COUNT=0")[1], "pin");
    assert_eq!(run(&supplied), ["", ""]);
}

#[test]
fn each_ec2_instance_type_gets_what_it_needs() {
    let program = Program::new(|rank| {
        let supplied = fabtrace_ofi::required_env(&settings()).unwrap();
        let word = |(name, value): (&str, OsString)| {
            let name = name.strip_prefix("NCCL_");
            Some(format!(" {}={}", name?, value.display())).filter(|it| !it.contains("TOPO"))
        };
        let words = String::from_iter(supplied.into_iter().filter_map(word));
        let device = Survey::take(&settings()).devices.remove(0).device;
        let told = format!("{} {}{words}", device.latency_us, device.cuda);
        assert_eq!(told, rank.argument::<String>());
    });
    let steps = "BUFFSIZE=8388608 P2P_NET_CHUNKSIZE=524288";
    let hopper = "NVLSTREE_MAX_CHUNKSIZE=524288 NVLS_CHUNKSIZE=524288 NET_FORCE_FLUSH=0";
    let (p5, one) = (format!("{steps} {hopper}"), "NETDEVS_POLICY=max:1");
    for (provider, traits, name, latency_cuda_variables) in [
        (
            "efa",
            "",
            "p4d.24xlarge",
            format!("75 false {steps} PROTO=Simple"),
        ),
        (
            "efa",
            "",
            "P4DE.24xlarge",
            format!("75 false {steps} PROTO=Simple"),
        ),
        (
            "efa-direct",
            "in-order",
            "p5.48xlarge",
            format!("75 true {p5}"),
        ),
        ("efa-direct", "in-order", "p5.4xlarge", "75 true".into()),
        (
            "efa-direct",
            "",
            "p5en.48xlarge",
            format!("35 true {p5} {one}"),
        ),
        // Writes that the provider emulates keep no order, whatever the card does.
        (
            "efa",
            "",
            "p5en.48xlarge",
            format!("35 false {p5} {one} PROTO=Simple"),
        ),
        (
            "efa-direct",
            "in-order",
            "p6-b300.48xlarge",
            format!("35 true {p5}"),
        ),
        (
            "efa-direct",
            "in-order",
            "g7e.48xlarge",
            format!("35 true {steps}"),
        ),
        ("efa", "", "c5n.18xlarge", "75 false PROTO=^LL128".into()),
        (VERBS, "", "p5.48xlarge", "0 false PROTO=^LL128".into()),
    ] {
        (host(&program, provider, traits).env("OFI_NCCL_FORCE_PRODUCT_NAME", name))
            .argument(latency_cuda_variables)
            .run();
    }
}

#[test]
fn verbs_takes_the_cards_that_nccl_would_under_names_of_its_own() {
    let program = Program::new(|rank| {
        let survey = Survey::take(&settings());
        let names = survey.devices.iter().map(|it| &*it.device.nccl_name);
        let reasons = survey.passed_over.iter().map(|other| &*other.reason);
        let reasons = reasons.filter(|reason| reason.contains("NCCL_IB_HCA"));
        let told = Vec::from_iter(names.chain(reasons)).join(" ");
        assert_eq!(told.replace("/fabtrace", "'"), rank.argument::<String>());
    });
    for (list, told) in [
        ("card", "card0' card1' card2' card3' card4'"),
        ("card1,card3", "card1' card3'"),
        (" card1 , card3,", "card1' card3'"),
        ("=card,card2", "card2'"),
        ("^card0,card4", "card1' card2' card3'"),
        ("^=card,card0:1,card1:2", "card1' card2' card3' card4'"),
        (
            "=card0:1,card1:2,card2:1:0:1,card3::1",
            "card0' card2' card3'",
        ),
        (
            "mlx5",
            "NCCL_IB_HCA=mlx5 allows none of card0:1, card1:1, card2:1, card3:1, card4:1",
        ),
    ] {
        let job = host(&program, VERBS, "").env("NCCL_IB_HCA", list);
        job.argument(told).run();
    }
    let all = "card0 card1 card2 card3 card4";
    let merging = host(&program, VERBS, "").env("NCCL_NET_FORCE_MERGE", "card0,card1");
    merging.argument(all).run();
    let efa = host(&program, "efa", "").env("NCCL_IB_HCA", "mlx5");
    efa.argument(all).run();
}

#[test]
fn devices_merge_within_four_rails() {
    let program = Program::new(|_| {
        let mut network = network();
        network.merge(&[0, 2], 5).unwrap();
        network.merge(&[1, 3], 5).unwrap();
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
            assert!(network.merge(wrong, 6).is_err(), "{wrong:?}");
        }
        assert_eq!(network.devices().len(), 6);

        // DSCP 46 is expedited forwarding, and 0x201 is FI_TC_LOW_LATENCY.
        assert_eq!(network.open(5, Some(46 << 2)).unwrap().caps().rails, 2);
        assert_eq!(calls(), ["class 0x201"; 2]);
    });
    host(&program, "efa", "in-order").run();
}
