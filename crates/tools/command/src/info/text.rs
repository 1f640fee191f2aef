//! The report, for a terminal.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::report::{Device, Report, Setting};

pub(super) fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    match (&report.libfabric, &report.provider) {
        (Some(version), Some(provider)) => {
            writeln!(out, "libfabric {version}, provider {provider}")?
        }
        (Some(version), None) => writeln!(out, "libfabric {version}, no provider")?,
        (None, _) => writeln!(out, "No libfabric: only the analysis commands work here")?,
    }
    if let Some(fate) = &report.gpu_memory {
        writeln!(out, "GPU memory {fate}")?;
    }
    if let Some(state) = &report.progress_threads {
        writeln!(out, "Progress threads {state}")?;
    }
    if let Some(reach) = &report.symmetric_memory {
        writeln!(out, "Symmetric memory {reach}")?;
    }
    tree(out, report)?;

    let passed_over = report
        .passed_over
        .iter()
        .map(|other| (&*other.provider, other.reason.clone()));
    table(out, "Providers passed over", passed_over.collect())?;
    table(
        out,
        "Settings",
        report.settings.iter().map(setting).collect(),
    )?;

    for (kind, lines) in [("warning", &report.warnings), ("error", &report.errors)] {
        for line in lines {
            writeln!(out, "\n{kind}: {line}")?;
        }
    }
    Ok(())
}

/// Each device under the GPUs nearest to it, and its rails under it.
fn tree(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for (index, device) in report.devices.iter().enumerate() {
        let key = (device.gpus.is_empty(), &device.gpus);
        places.entry(key).or_default().push((index, device));
    }
    for ((_, gpus), devices) in places {
        match gpus.len() {
            0 if report.gpus.is_empty() => writeln!(out, "\nNo GPU")?,
            0 => writeln!(out, "\nNear no GPU")?,
            _ => writeln!(out, "\nGPU {}", gpus.join(", "))?,
        }
        for (position, &(index, device)) in devices.iter().enumerate() {
            let last = position + 1 == devices.len();
            let Device {
                name, lifeline_ip, ..
            } = device;
            let speed = speed(device.speed_mbps);
            writeln!(
                out,
                "{} device {index}  {name}  {speed}  lifeline {lifeline_ip}",
                branch(last)
            )?;
            rails(out, if last { "   " } else { "│  " }, device)?;
        }
    }
    let is_served = |gpu: &&String| {
        report
            .devices
            .iter()
            .any(|device| device.gpus.contains(gpu))
    };
    let others: Vec<_> = report
        .gpus
        .iter()
        .filter(|gpu| !is_served(gpu))
        .map(String::as_str)
        .collect();
    if !others.is_empty() {
        writeln!(out, "\nGPU {}\n└─ no device of its own", others.join(", "))?;
    }
    Ok(())
}

fn rails(out: &mut impl Write, indent: &str, device: &Device) -> io::Result<()> {
    for (index, rail) in device.rails.iter().enumerate() {
        let branch = branch(index + 1 == device.rails.len());
        let place = rail
            .bus_id
            .as_ref()
            .map(|id| format!("  {id}"))
            .unwrap_or_default();
        writeln!(
            out,
            "{indent}{branch} rail {index}  {}  {}{place}",
            rail.name,
            speed(rail.speed_mbps)
        )?;
    }
    Ok(())
}

fn branch(last: bool) -> &'static str {
    if last { "└─" } else { "├─" }
}

fn speed(mbps: u32) -> String {
    format!("{} Gbit/s", f64::from(mbps) / 1000.0)
}

fn setting(
    Setting {
        name,
        value,
        set_by,
    }: &Setting,
) -> (&str, String) {
    let value = match set_by {
        None => value.clone(),
        Some(variable) if variable == name => format!("{value}  (set)"),
        Some(variable) => format!("{value}  (set by {variable})"),
    };
    (name, value)
}

fn table(out: &mut impl Write, title: &str, rows: Vec<(&str, String)>) -> io::Result<()> {
    let Some(width) = rows.iter().map(|(name, _)| name.len()).max() else {
        return Ok(());
    };
    writeln!(out, "\n{title}")?;
    rows.iter()
        .try_for_each(|(name, text)| writeln!(out, "  {name:width$}  {text}"))
}

#[cfg(test)]
mod tests {
    use super::super::report::Rail;
    use super::*;

    #[test]
    fn the_tree_puts_devices_under_their_gpus() {
        let device = |gpus: &[&str], rails: &[&str]| Device {
            name: rails.join("+"),
            speed_mbps: 2_500 * rails.len() as u32,
            lifeline_ip: "::1".into(),
            gpus: gpus.iter().map(|&gpu| gpu.into()).collect(),
            rails: (rails.iter())
                .map(|&name| Rail {
                    name: name.into(),
                    speed_mbps: 2_500,
                    bus_id: Some(name.to_uppercase()),
                })
                .collect(),
            ..Device::default()
        };
        let report = Report {
            gpus: vec!["G0".into(), "G1".into(), "G2".into()],
            devices: vec![
                device(&[], &["a"]),
                device(&["G0", "G1"], &["b", "c"]),
                device(&["G0", "G1"], &["d"]),
            ],
            ..Report::default()
        };
        let mut out = Vec::new();
        tree(&mut out, &report).unwrap();
        let expected = "
GPU G0, G1
├─ device 1  b+c  5 Gbit/s  lifeline ::1
│  ├─ rail 0  b  2.5 Gbit/s  B
│  └─ rail 1  c  2.5 Gbit/s  C
└─ device 2  d  2.5 Gbit/s  lifeline ::1
   └─ rail 0  d  2.5 Gbit/s  D

Near no GPU
└─ device 0  a  2.5 Gbit/s  lifeline ::1
   └─ rail 0  a  2.5 Gbit/s  A

GPU G2
└─ no device of its own
";
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
