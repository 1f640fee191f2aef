//! `fabtrace export`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabtrace_diagnose::Options;
use fabtrace_export::{Collective, Finding, Job, Progress, Selection, Summary};
use fabtrace_settings::{Loaded, parse};
use fabtrace_words::{agree, list, printable};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::output;

/// More processes than this are summed up, not listed.
const MAX_ROWS: usize = 32;
/// How long the reader of a pipe may take to open it.
const READER_WAIT: Duration = Duration::from_secs(5);
/// How many findings are marked.
const MAX_FINDINGS: usize = 5;

/// Merge the traces and recorder files of a job into one timeline
///
/// Clocks are aligned from the messages themselves, and arrows lead from each collective to its
/// messages and from each send to its receive.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace export fabtrace -o job.pftrace    everything; open it at ui.perfetto.dev
  fabtrace export fabtrace -o part.pftrace --from 2s --to 2.1s --rank 0-3,8
  fabtrace export fabtrace -o one.pftrace --collective AllReduce:120
  fabtrace export fabtrace -o job.json       Chrome's JSON")]
pub(crate) struct Args {
    /// Folders, *.pftrace traces and *.ftrec recorder files [default: FABTRACE_DIR]
    #[arg(value_name = "DIR")]
    paths: Vec<PathBuf>,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The kind of file [default: chrome for *.json, otherwise perfetto]
    #[arg(long)]
    format: Option<Format>,
    /// Start this long after the job's first event, such as 1.5s or 200ms
    #[arg(long, value_name = "TIME", value_parser = parse::duration(Duration::ZERO))]
    from: Option<Duration>,
    /// Stop this long after the job's first event
    #[arg(long, value_name = "TIME", value_parser = parse::duration(Duration::ZERO))]
    to: Option<Duration>,
    /// Only the job with this id: its launcher's, or FABTRACE_JOB_ID
    #[arg(long, value_name = "ID", value_parser = crate::cluster::job_id)]
    job_id: Option<String>,
    /// Only these ranks, such as 0-3,8
    #[arg(long, value_name = "RANKS", value_delimiter = ',', value_parser = Selection::range)]
    rank: Vec<RangeInclusive<u64>>,
    /// Only these operations and their messages: AllReduce, AllReduce:12 or AllReduce:10-20
    #[arg(long, value_name = "FUNC[:SEQ]", value_delimiter = ',')]
    collective: Vec<Collective>,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Format {
    Perfetto,
    Chrome,
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    if let (Some(from), Some(to)) = (args.from, args.to) {
        ensure!(from <= to, "--from {from:?} is later than --to {to:?}");
    }
    if args.paths.is_empty() {
        args.paths.push(Loaded::from_env().settings.dir);
    }
    let is_json = args
        .output
        .extension()
        .is_some_and(|extension| extension == "json");
    let format = match (args.format, is_json) {
        (Some(Format::Chrome), _) | (None, true) => fabtrace_export::Format::Chrome,
        (Some(Format::Perfetto), _) | (None, false) => fabtrace_export::Format::Perfetto,
    };
    let selection = Selection {
        job_id: args.job_id,
        from: args.from,
        to: args.to,
        ranks: args.rank,
        collectives: args.collective,
    };

    let style = ProgressStyle::with_template("{msg:15} {wide_bar} {percent:>3}%")?;
    let bar = ProgressBar::no_length()
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let mut progress = |Progress { stage, done, total }| {
        bar.set_message(stage);
        bar.set_length(total);
        bar.set_position(done);
    };
    let mut job = Job::survey(&args.paths, &mut progress)?;
    job.check(&selection)?;
    // Traces alone give no diagnosis, and then there is nothing to mark.
    let options = Options {
        job_id: selection.job_id.as_deref(),
        is_flat: true,
        ..Options::default()
    };
    if let Ok(report) = fabtrace_diagnose::diagnose(&args.paths, &options) {
        let findings = report.findings.iter().take(MAX_FINDINGS).map(to_mark);
        job.explain(findings.collect(), report.comm_names);
    }
    let name = args.output.display();
    let (mut out, mut report): (Box<dyn Write>, Box<dyn Write>) = if args.output == Path::new("-") {
        (Box::new(io::stdout()), Box::new(io::stderr()))
    } else {
        ensure!(
            !job.reads(&args.output),
            "{name} holds records of the job; choose another output"
        );
        let file = create(&args.output).with_context(|| format!("cannot make {name}"))?;
        (Box::new(file), Box::new(io::stdout()))
    };
    let summary = job.write(&selection, format, &mut out, &mut progress)?;
    bar.finish_and_clear();

    if args.json {
        output::json(report, &summary)?;
    } else {
        describe(&mut report, &summary)?;
        writeln!(report, "Wrote {name}; open it at https://ui.perfetto.dev")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A pipe that nobody reads would hold us up without a word.
fn create(path: &Path) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
    let open = || rustix::fs::open(path, flags | OFlags::NONBLOCK, Mode::from(0o666));
    let began = Instant::now();
    loop {
        match open() {
            Err(Errno::NXIO) if began.elapsed() < READER_WAIT => thread::sleep(READER_WAIT / 100),
            Err(Errno::NXIO) => return Err(io::Error::other("it is a pipe that nobody reads")),
            opened => {
                let file = opened?;
                rustix::fs::fcntl_setfl(&file, flags)?;
                return Ok(file.into());
            }
        }
    }
}

fn to_mark(finding: &fabtrace_diagnose::Finding) -> Finding {
    Finding {
        summary: finding.summary.clone(),
        evidence: finding.evidence.join(" "),
        culprit: finding.culprit.host.clone().zip(finding.culprit.pid),
        is_stop: finding.kind.stops_the_job(),
    }
}

fn describe(out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
    let Summary {
        processes,
        early_receives,
        notes,
    } = summary;
    let span = |ns: u64| format!("{:.1?}", Duration::from_nanos(ns));
    if processes.len() <= MAX_ROWS {
        let hosts: Vec<_> = processes
            .iter()
            .map(|process| printable(&process.host))
            .collect();
        let width = hosts
            .iter()
            .map(|host| host.chars().count())
            .fold(4, usize::max);
        writeln!(
            out,
            "rank  {:width$}      pid     sends  receives  clock offset       drift  within",
            "host"
        )?;
        for (process, host) in processes.iter().zip(hosts) {
            let clock = process.clock;
            let sign = if clock.offset_ns < 0 { '-' } else { '+' };
            writeln!(
                out,
                "{:>4}  {host:width$}  {:>7}  {:>8}  {:>8}  {:>12}  {:>+6.1} ppm  {}",
                process.rank.map_or("-".to_owned(), |rank| rank.to_string()),
                process.pid,
                process.sends,
                process.receives,
                format!("{sign}{}", span(clock.offset_ns.unsigned_abs())),
                clock.drift_ppm,
                match clock.error_ns {
                    Some(0) => "(reference)".to_owned(),
                    Some(error_ns) => span(error_ns),
                    None => "(unknown)".to_owned(),
                },
            )?;
        }
    }
    let jobs = BTreeSet::from_iter(processes.iter().filter_map(|it| it.job_id.as_deref()));
    if !jobs.is_empty() {
        let label = agree(jobs.len(), "Job", "Jobs, for --job-id");
        writeln!(out, "{label}: {}.", list(jobs.into_iter().map(printable)))?;
    }
    let sum = |count: fn(&fabtrace_export::ProcessSummary) -> u64| {
        processes.iter().map(count).fold(0, u64::saturating_add)
    };
    writeln!(
        out,
        "Processes: {}. Operations: {}. Sends: {}. Unfinished slices: {}. Dropped events: {}.",
        processes.len(),
        sum(|process| process.operations),
        sum(|process| process.sends),
        sum(|process| process.unfinished),
        sum(|process| process.dropped),
    )?;
    if let Some(worst) = processes
        .iter()
        .filter_map(|process| process.clock.error_ns)
        .max()
        .filter(|&worst| worst > 0)
    {
        writeln!(out, "Clocks are aligned to within {}.", span(worst))?;
    }
    match sum(|process| process.clock.error_ns.is_none().into()) {
        0 => {}
        count => writeln!(
            out,
            "Clocks with no error bound, for want of messages both ways: {count}."
        )?,
    }
    if *early_receives > 0 {
        writeln!(
            out,
            "No clock correction fits all messages: {early_receives} arrive before they leave."
        )?;
    }
    notes
        .iter()
        .try_for_each(|note| writeln!(out, "note: {}", printable(note)))
}
