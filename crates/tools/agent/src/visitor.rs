//! Has a helper process take the clues of one user's ranks at a time.
//!
//! A reader of stacks and the GPU's driver both take much memory, and may hang or crash. In a process of
//! their own, all that ends with it.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use fabtrace_clues::Clues;
use fabtrace_examine::Visit;

/// A helper that says nothing for this long is killed.
const LIMIT: Duration = Duration::from_secs(20);
/// How much one may say.
const MAX_BYTES: u64 = 8 << 20;
/// How many that were killed may be stuck in a driver, before no more are started.
const MAX_STUCK: usize = 8;

#[derive(Debug)]
pub(crate) struct Visitor {
    /// A program and its arguments, or nothing if no clues are to be taken.
    words: Vec<OsString>,
    waiting: VecDeque<(u32, Vec<Visit>)>,
    helper: Option<Helper>,
    /// Those that have yet to be reaped.
    ended: Vec<Child>,
}

#[derive(Debug)]
struct Helper {
    process: Child,
    user: u32,
    clues: Receiver<Clues>,
    heard: Instant,
}

impl Visitor {
    pub(crate) fn new(words: Vec<OsString>) -> Self {
        Self {
            words,
            waiting: VecDeque::new(),
            helper: None,
            ended: Vec::new(),
        }
    }

    /// Returns the clues that have come since the last call, each with its user. When all visits have
    /// been made, it asks `due` for more. It does not wait.
    pub(crate) fn step(&mut self, due: impl FnOnce() -> Vec<(u32, Visit)>) -> Vec<(u32, Clues)> {
        let taken = self.take();
        self.ended
            .retain_mut(|it| matches!(it.try_wait(), Ok(None)));
        if self.helper.is_some() || self.words.is_empty() || self.ended.len() >= MAX_STUCK {
            return taken;
        }
        if self.waiting.is_empty() {
            let mut by_user = BTreeMap::<u32, Vec<Visit>>::new();
            (due().into_iter())
                .for_each(|(user, visit)| by_user.entry(user).or_default().push(visit));
            self.waiting.extend(by_user);
        }
        if let Some((user, visits)) = self.waiting.pop_front() {
            match self.start(user, visits) {
                Ok(helper) => self.helper = Some(helper),
                Err(error) => _ = writeln!(io::stderr(), "fabtrace: cannot take clues: {error}"),
            }
        }
        taken
    }

    fn take(&mut self) -> Vec<(u32, Clues)> {
        let mut taken = Vec::new();
        let over = self.helper.take_if(|helper| {
            loop {
                match helper.clues.try_recv() {
                    Ok(clues) => taken.push((helper.user, clues)),
                    Err(TryRecvError::Empty) => break helper.heard.elapsed() > LIMIT,
                    Err(TryRecvError::Disconnected) => break true,
                }
                helper.heard = Instant::now();
            }
        });
        if let Some(Helper { mut process, .. }) = over {
            let _ = process.kill();
            self.ended.push(process);
        }
        taken
    }

    fn start(&self, user: u32, visits: Vec<Visit>) -> io::Result<Helper> {
        let ((its_input, input), (output, its_output)) = (io::pipe()?, io::pipe()?);
        let (sender, clues) = mpsc::channel();
        fabtrace_guest::spawn("fabtrace-visit", move || {
            // A helper that has gone shows in its output too.
            let _ = serde_json::to_writer(input, &visits);
            let lines = BufReader::new(output.take(MAX_BYTES))
                .lines()
                .map_while(Result::ok);
            let mut all = lines.filter_map(|line| serde_json::from_str(&line).ok());
            all.try_for_each(|clues| sender.send(clues).ok())
        })?;
        let process = Command::new(&self.words[0])
            .args(&self.words[1..])
            .stdin(its_input)
            .stdout(its_output)
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Helper {
            process,
            user,
            clues,
            heard: Instant::now(),
        })
    }
}
