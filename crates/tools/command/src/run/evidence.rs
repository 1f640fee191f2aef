//! Keeps the recorder files of one launch, and says what they show.

use std::io::{self, Write};
use std::panic;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use fabtrace_diagnose::{Kind, Report};
use fabtrace_examine::Launch;
use fabtrace_records::{EXTENSION, Recording, files_in};
use fabtrace_settings::Settings;

/// A job that outlives a signal by this long has ended for some other reason.
const GRACE: Duration = Duration::from_secs(120);

/// Copies of live files, each with the name of its dump.
pub(super) type Copies = Vec<(String, Recording)>;

/// The process whose file this is, if that is one of the launch's ranks.
pub(super) fn pid_of(launch: &Launch, path: &Path) -> Option<u32> {
    let recording = Recording::load_tables(path).ok()?;
    launch.owns(&recording).then_some(recording.process.pid)
}

#[derive(Debug)]
pub(super) struct Evidence {
    launch: Launch,
    /// When the ranks' records were last saved.
    saved: Option<Instant>,
}

impl Evidence {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            launch: Launch::new(
                fabtrace_rundir::locate(settings),
                settings.dir.clone(),
                &fabtrace_dispatch::job_id(settings),
            ),
            saved: None,
        }
    }

    pub(super) fn launch(&self) -> &Launch {
        &self.launch
    }

    /// The launch's recorder files in `dir`.
    fn files_in(&self, dir: &Path) -> impl Iterator<Item = PathBuf> {
        // Files are named after their host. Those of others, maybe thousands, are not opened.
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let prefix: String = host
            .chars()
            .take_while(|c| c.is_ascii_alphanumeric() || *c == '-')
            .collect();
        let local = move |path: &PathBuf| {
            (path.file_name()).is_some_and(|name| name.to_string_lossy().starts_with(&prefix))
        };
        let files = files_in(dir).into_iter().flatten();
        files
            .filter(local)
            .filter(|path| pid_of(&self.launch, path).is_some())
    }

    fn live_files(&self) -> impl Iterator<Item = PathBuf> {
        self.files_in(&self.launch.run_dir)
    }

    /// Reads the ranks' live files. That takes only memory, so a signal can wait for it.
    ///
    /// Soon after a signal it reads nothing: what was saved then shows the job as it stood, and all
    /// that came later is the signal's doing.
    pub(super) fn copy(&self) -> Copies {
        if self.saved.is_some_and(|saved| saved.elapsed() < GRACE) {
            return Copies::new();
        }
        let copy = |path: PathBuf| {
            let name = format!("{}-snapshot.{EXTENSION}", path.file_stem()?.display());
            Some((name, Recording::load(&path).ok()?))
        };
        self.live_files().filter_map(copy).collect()
    }

    pub(super) fn save(&mut self, copies: &Copies) -> anyhow::Result<()> {
        for (name, recording) in copies {
            let path = self.launch.dir.join(name);
            (std::fs::create_dir_all(&self.launch.dir).and_then(|()| recording.save(&path)))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        if !copies.is_empty() {
            self.saved = Some(Instant::now());
        }
        Ok(())
    }

    /// Collects the files of a job that has failed, and writes the diagnosis.
    pub(super) fn explain(mut self, out: &mut impl Write) -> anyhow::Result<()> {
        let saved = self.save(&self.copy());
        let mut files: Vec<_> = self.files_in(&self.launch.dir).collect();
        if let Err(error) = &saved {
            writeln!(out, "fabtrace: {error:#}; reading the live files instead")?;
            files.extend(self.live_files());
        }
        if files.is_empty() {
            let why =
                "its ranks never began to communicate, ended cleanly, or had the recorder off";
            return Ok(writeln!(out, "fabtrace: the job left no records: {why}")?);
        }

        files.extend(Vec::from_iter(
            files.iter().flat_map(|it| Launch::files_beside(it)),
        ));
        let diagnose = || fabtrace_diagnose::diagnose(&files, &Default::default());
        let report =
            panic::catch_unwind(diagnose).map_err(|_| anyhow!("the diagnosis failed"))??;
        if is_of_whole_job(&report) {
            return Ok(writeln!(
                out,
                "\nfabtrace: the job's records show:\n\n{report}"
            )?);
        }
        let (here, all) = (
            report.processes.len(),
            report.processes.len() + report.missing,
        );
        let dir = self.launch.dir.display();
        let next = match saved {
            Ok(()) => format!("once all hosts' records are in one folder: fabtrace diagnose {dir}"),
            Err(_) => "run `fabtrace snapshot` on every host".to_owned(),
        };
        Ok(writeln!(
            out,
            "fabtrace: this host has the records of {here} of the job's {all} ranks, which give no \
             verdict; {next}"
        )?)
    }
}

/// From one host, every other host looks like the culprit. But one rank alone may be missing because
/// it never got as far as NCCL.
fn is_of_whole_job(report: &Report) -> bool {
    let is_absence = (report.findings.first()).is_some_and(|it| it.kind == Kind::NeverPosted);
    report.missing == 0 || (report.missing == 1 && report.processes.len() > 1 && is_absence)
}

/// Says what went wrong on our side, which must never change how the job ends.
pub(super) fn or_warn(outcome: anyhow::Result<()>) {
    if let Err(error) = outcome {
        let _ = writeln!(io::stderr(), "fabtrace: {error:#}");
    }
}
