//! What the culprit's host, GPU and NICs say of a finding, and nothing that does not bear on it.

use std::os::unix::process::ExitStatusExt;

use fabtrace_clues::{Gpu, Nic};

use crate::job::{Job, Who};
use crate::summary::Process;
use crate::{Culprit, Finding, Kind, stats, words};

const SIGKILL: i32 = 9;
/// A busy GPU is often held a little below its highest clock.
const USUAL_CLOCK: f64 = 0.85;

pub(super) fn add(job: &Job, who: Who, finding: &mut Finding) {
    let process = &job[who];
    let uuids = process.members.iter().map(|member| member.gpu.as_str());
    let mut uuids = Vec::from_iter(uuids.filter(|uuid| !uuid.is_empty()));
    uuids.dedup();
    finding.culprit.gpu = stats::sole(uuids).map(str::to_owned);

    match finding.kind {
        Kind::Died => {
            add_ending(process, finding);
            add_gpus(process, finding);
        }
        Kind::Froze | Kind::NeverPosted | Kind::GpuStuck | Kind::Straggler => {
            add_gpus(process, finding);
        }
        _ => {}
    }
}

/// Quotes the NICs at each end that may be at fault.
pub(super) fn add_path(job: &Job, finding: &mut Finding) {
    if !matches!(
        finding.kind,
        Kind::SlowRail | Kind::LostRail | Kind::StuckRail | Kind::Failed
    ) {
        return;
    }
    let Culprit { far_end, ends, .. } = &finding.culprit;
    let ends = far_end.iter().chain(ends.iter().flatten());
    let ends = ends.filter_map(|end| job.find(end.host.as_deref()?, end.pid?));
    for who in Vec::from_iter(super::culprit(job, finding).into_iter().chain(ends)) {
        add_nics(job, who, finding);
    }
}

fn add_ending(process: &Process, finding: &mut Finding) {
    let status = process.ended.and_then(|(_, status)| status);
    let ending = status.map(|status| format!("It ended with {}", words::status(status)));
    if let Some(ending) = ending.filter(|it| !finding.evidence.iter().any(|e| e.starts_with(it))) {
        finding.evidence.push(format!("{ending}."));
    }
    if process.clues.out_of_memory && status.is_none_or(|it| it.signal() == Some(SIGKILL)) {
        let evidence = "The kernel's out-of-memory killer struck on its host just then.";
        finding.evidence.push(evidence.to_owned());
        finding.advice = "Give the job more memory, or have it use less, as with fewer workers in \
                          its data loader. The other ranks only followed."
            .to_owned();
    }
}

fn add_gpus(process: &Process, finding: &mut Finding) {
    let is_suspect = matches!(finding.kind, Kind::Died | Kind::GpuStuck);
    let Some(gpus) = &process.clues.gpus else {
        if is_suspect && !process.clues.out_of_memory {
            finding.advice += " Its GPU's errors are not on record: check `dmesg` on its host.";
        }
        return;
    };
    for gpu in &gpus.value {
        let number = gpu.index.map(|index| format!("number {index}, "));
        let name = format!("Its GPU ({}{})", number.unwrap_or_default(), gpu.uuid);
        let mut faults = faults(gpu);
        faults.extend(throttling(gpu).filter(|_| finding.kind == Kind::Straggler));
        if !faults.is_empty() {
            (finding.evidence).push(format!("{name} {}.", words::list(faults)));
        } else if finding.kind == Kind::GpuStuck {
            (finding.evidence).push(format!("{name} has no error on record."));
        }
    }
}

fn faults(gpu: &Gpu) -> Vec<String> {
    let xids = gpu.xids.iter().map(|&xid| match meaning(xid) {
        Some(meaning) => format!("Xid {xid} ({meaning})"),
        None => format!("Xid {xid}"),
    });
    let ecc = words::count(gpu.ecc_errors as usize, "uncorrected ECC error");
    let faults = [
        (gpu.lost).then(|| "no longer answers its driver".to_owned()),
        (!gpu.xids.is_empty()).then(|| format!("reported {}", words::list(xids))),
        (gpu.ecc_errors > 0).then(|| format!("has had {ecc}")),
    ];
    faults.into_iter().flatten().collect()
}

/// The common ones of NVIDIA's catalogue.
fn meaning(xid: u64) -> Option<&'static str> {
    Some(match xid {
        13 | 31 | 43 => "a kernel's fault, mostly a bad address in the program",
        45 => "work ended after an earlier error",
        48 | 63 | 64 | 94 | 95 => "a memory error",
        74 => "an NVLink error",
        79 => "it fell off the bus",
        119 | 120 => "its firmware does not answer",
        _ => return None,
    })
}

fn throttling(gpu: &Gpu) -> Option<String> {
    let (now, most) = gpu.clock_mhz?;
    let is_slow = f64::from(now) < USUAL_CLOCK * f64::from(most) && !gpu.throttled_by.is_empty();
    let reasons = words::list(gpu.throttled_by.iter().cloned());
    is_slow.then(|| format!("ran at {now} of {most} MHz, held down by {reasons}"))
}

/// Whether a rail of this name is that NIC. libfabric puts an ending on the name of an EFA card.
pub(crate) fn is_nic(rail: &str, nic: &Nic) -> bool {
    rail.trim_end_matches("-rdm") == nic.name
}

/// Over another transport the rank's NIC is not known, so each that has gone wrong is quoted.
fn add_nics(job: &Job, who: Who, finding: &mut Finding) {
    let is_named = |nic: &Nic| {
        let rail = finding.culprit.nic.as_deref();
        rail.map(|rail| is_nic(rail, nic))
    };
    let mut evidence = Vec::new();
    for nic in nics(&job[who]).filter(|nic| is_named(nic) != Some(false)) {
        let faults = nic_faults(job, nic, is_named(nic).is_some());
        if !faults.is_empty() {
            let (owner, faults) = (job.short_name(who), words::list(faults));
            evidence.push(format!("On the host of {owner}, {} {faults}.", nic.name));
        }
    }
    finding.evidence.append(&mut evidence);
}

fn nics(process: &Process) -> impl Iterator<Item = &Nic> {
    process.clues.nics.iter().flat_map(|nics| &nics.value)
}

/// Most hosts have ports that are never used, so for a NIC that is not known to be `in_use`, only a
/// change or a difference from the other hosts counts.
fn nic_faults(job: &Job, nic: &Nic, in_use: bool) -> Vec<String> {
    let namesakes = || (job.processes.iter().flat_map(nics)).filter(|it| it.name == nic.name);
    let start = nic.at_start.as_deref();
    let is_mostly_up = namesakes().filter(|it| it.up).count() * 2 > namesakes().count();
    let mut faults = Vec::new();
    if !nic.up && (in_use || is_mostly_up || start.is_some_and(|start| start.up)) {
        faults.push("has its link down".to_owned());
    }
    let speeds = namesakes().filter_map(|it| it.speed_mbps).map(f64::from);
    let usual = stats::median(speeds).map(|usual| usual as u32);
    let usual = usual.max(start.and_then(|start| start.speed_mbps));
    if let Some((speed, usual)) = nic.speed_mbps.zip(usual).filter(|(a, b)| nic.up && a < b) {
        faults.push(format!("runs at {speed} Mbit/s in place of {usual}"));
    }
    let before = |name| start.and_then(|it| it.errors.get(name)).unwrap_or(&0);
    let errors = nic.errors.iter().filter(|&(name, n)| n > before(name));
    let errors = words::list(errors.map(|(name, n)| format!("{name} {}", n - before(name))));
    match start {
        _ if errors.is_empty() => {}
        Some(_) => faults.push(format!("has counted {errors} since the rank began")),
        None if in_use => faults.push(format!("has counted {errors} since its driver began")),
        None => {}
    }
    faults
}
