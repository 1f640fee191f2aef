//! Two ranks on two hosts, of which the first dials the second and sends to it.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::{iter, thread};

use fabtrace_driver::{Net, Result, log, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;
use support::{Child, Hosts, Job, Program, Rank, Running, libfabric2, limit, pattern};

/// On tcp a send ends before it has arrived, so only the last shows that the one before never did.
const SIZES: [usize; 3] = [64, 1 << 20, 1 << 20];
/// A rank that has this variable leaves itself only so many descriptors, out of [`DESCRIPTORS`].
pub(crate) const SPARE: &str = "TEST_SPARE_DESCRIPTORS";
pub(crate) const DESCRIPTORS: u64 = 200;

/// The ranks stay until the test kills them.
fn program() -> Program {
    Program::new(|rank| {
        let mut ballast = Vec::new();
        let work = if rank.index() == 0 { send } else { receive };
        let outcome = rank.plugin().init(1).and_then(|net| {
            let net = ManuallyDrop::new(net);
            work(rank, &net, &mut ballast)
        });
        drop(ballast);
        let error = outcome.err().map(|error| error.to_string());
        let said = serde_json::to_string(&(error, log::warnings())).unwrap();
        rank.put(&format!("said.{}", rank.index()), said);
        thread::sleep(limit());
    })
}

fn send(rank: &Rank, net: &Net, ballast: &mut Vec<File>) -> Result<()> {
    let mut handle = rank.handle("handle");
    use_descriptors_up(ballast, || ());
    let mut sender = poll(limit(), "connect", || net.connect(0, &mut handle))?;
    for size in SIZES {
        let mut buffer = sender.buffer(size)?;
        pattern::fill(buffer.bytes_mut(), 1);
        poll(limit(), "isend", || sender.isend(buffer.all()))?.wait(limit())?;
    }
    Ok(())
}

fn receive(rank: &Rank, net: &Net, ballast: &mut Vec<File>) -> Result<()> {
    let mut listener = net.listen(0)?;
    use_descriptors_up(ballast, || rank.put("handle", listener.handle()));
    let mut receiver = poll(limit(), "accept", || listener.accept())?;
    for size in SIZES {
        let mut buffer = receiver.buffer(size)?;
        poll(limit(), "irecv", || receiver.irecv(&[buffer.all()]))?.wait(limit())?;
        pattern::check(buffer.bytes(), 1);
    }
    Ok(())
}

/// Runs `last` as late as it can, if it needs one descriptor.
fn use_descriptors_up(ballast: &mut Vec<File>, last: impl FnOnce()) {
    let Ok(spare) = std::env::var(SPARE) else {
        return last();
    };
    let (current, old) = (Some(DESCRIPTORS), getrlimit(Resource::Nofile));
    setrlimit(Resource::Nofile, Rlimit { current, ..old }).unwrap();
    let open = || iter::from_fn(|| File::open("/dev/null").ok());
    ballast.extend(open());
    ballast.truncate(ballast.len() - 4);
    last();
    ballast.extend(open());
    ballast.truncate(ballast.len() - spare.parse::<usize>().unwrap());
}

/// Runs `test` side by side on the system's libfabric and on libfabric 2. Each call of its argument
/// gives a job on new hosts.
pub(crate) fn on_each_libfabric(test: impl Fn(&dyn Fn(usize) -> Option<(Job, Hosts)>) + Sync) {
    let program = program();
    let on = |folder: Option<&std::path::Path>| {
        test(&|rails| {
            let hosts = Hosts::new(2, rails)?;
            let job = hosts.place(program.job(2));
            let job = folder
                .into_iter()
                .fold(job, |job, it| job.env("LD_LIBRARY_PATH", it));
            Some((job, hosts))
        });
    };
    let newer = libfabric2();
    thread::scope(|scope| {
        scope.spawn(|| on(None));
        scope.spawn(|| newer.as_deref().map(|folder| on(Some(folder))));
    });
}

/// Leaves the choice of interfaces to the plugin.
pub(crate) fn unnamed(job: Job) -> Job {
    job.env("FI_TCP_IFACE", "").env("FI_NET_IFACE", "")
}

/// A job whose ranks have been started.
pub(crate) struct Trial(Running);

impl Trial {
    pub(crate) fn start(job: Job) -> Self {
        Self(job.start())
    }

    /// A rank's error and its warnings, once it has finished or failed.
    pub(crate) fn said(&mut self, rank: usize) -> (Option<String>, Vec<String>) {
        serde_json::from_slice(&self.0.get(&format!("said.{rank}"))).unwrap()
    }

    /// Asserts that the data arrived, and returns the warnings of the receiver.
    #[track_caller]
    pub(crate) fn succeeds(&mut self) -> Vec<String> {
        assert_eq!(self.said(0).0, None);
        let (error, warnings) = self.said(1);
        assert_eq!(error, None);
        warnings
    }

    /// Asserts that a rank fails, and has logged a line with all of `words`.
    #[track_caller]
    pub(crate) fn fails_with(&mut self, rank: usize, words: &[&str]) {
        let (error, warnings) = self.said(rank);
        assert!(error.is_some_and(|error| error.contains("returned")));
        let says_all = |line: &String| words.iter().all(|word| line.contains(word));
        assert!(warnings.iter().any(says_all), "no {words:?}");
        assert!(!warnings.concat().contains('\\'), "{warnings:?}");
    }

    /// The only finding.
    #[track_caller]
    pub(crate) fn finding(&self) -> Value {
        let report = Child::run(&mut self.0.fabtrace(&["diagnose", "--json"])).stdout;
        let findings = serde_json::from_str::<Value>(&report).unwrap()["findings"].take();
        assert_eq!(findings.as_array().unwrap().len(), 1, "{report}");
        findings[0].clone()
    }

    /// Asserts that the only finding says `summary`, gives `advice`, and blames neither end.
    #[track_caller]
    pub(crate) fn blames_the_way(&self, summary: &str, advice: &str) {
        let finding = self.finding();
        let text = |field: &str| finding[field].as_str().unwrap();
        assert!(text("summary").contains(summary), "{finding:#}");
        assert!(text("advice").contains(advice), "{finding:#}");
        assert!(!text("advice").contains("cables"), "{finding:#}");
        assert_eq!(finding["culprit"]["rank"], Value::Null, "{finding:#}");
    }
}
