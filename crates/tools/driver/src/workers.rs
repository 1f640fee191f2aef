//! Child processes that each drive a plugin, and talk with their parent in lines of JSON.
//!
//! The parent holds [`Workers`]. A worker calls [`read`], [`write`] and [`wait_for_dismissal`].

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The variables that keep libfabric's tcp providers on loopback.
pub const LOOPBACK: [(&str, &str); 2] = [("FI_TCP_IFACE", "lo"), ("FI_NET_IFACE", "lo")];

/// Starts each message, since a plugin or a profiler may write to a worker's output too.
const MARK: &str = "\x1e";

/// Processes that send messages of type `M`. They are killed when this is dropped, or when the
/// thread that started them ends.
#[derive(Debug)]
pub struct Workers<M> {
    noun: String,
    children: Vec<Child>,
    /// How long to wait for one that is ending, if not for as long as it takes.
    patience: Option<Duration>,
    /// `None` says that a worker's output has ended.
    news: mpsc::Receiver<(usize, Option<M>)>,
    post: mpsc::Sender<(usize, Option<M>)>,
}

impl<M: DeserializeOwned + Send + 'static> Workers<M> {
    /// None yet. Errors call each of them `noun` and its index.
    pub fn new(noun: &str) -> Self {
        let (post, news) = mpsc::channel();
        Self {
            noun: noun.into(),
            children: Vec::new(),
            patience: None,
            news,
            post,
        }
    }

    /// Gives up on one that takes longer than this to end. No signal ends a wait inside a driver.
    #[must_use]
    pub fn impatient(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Starts the next one, and gives its index.
    pub fn spawn(&mut self, command: &mut Command) -> io::Result<usize> {
        // SAFETY: the hook is one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().expect("its output is piped"));
        let (index, post) = (self.children.len(), self.post.clone());
        self.children.push(child);
        thread::Builder::new().spawn(move || {
            for line in output.split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                match line
                    .split_once(MARK)
                    .map(|(_, json)| serde_json::from_str(json))
                {
                    Some(Ok(message)) => drop(post.send((index, Some(message)))),
                    _ => drop(writeln!(io::stderr(), "{line}")),
                }
            }
            let _ = post.send((index, None));
        })?;
        Ok(index)
    }

    /// Their process ids.
    pub fn pids(&self) -> Vec<u32> {
        self.children.iter().map(Child::id).collect()
    }

    /// Sends one of them a message.
    pub fn tell(&mut self, index: usize, message: &impl Serialize) -> io::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        let input = self.children[index]
            .stdin
            .as_mut()
            .expect("its input is piped");
        input
            .write_all(line.as_bytes())
            .map_err(|_| self.ended(index))
    }

    /// Waits for a message from any of them. It is an error if one ends first.
    pub fn hear(&mut self) -> io::Result<(usize, M)> {
        let news = self.news.recv().expect("this holds a sender");
        self.understand(news)
    }

    /// As [`hear`](Self::hear), but it fails with [`io::ErrorKind::TimedOut`] at the deadline.
    pub fn hear_by(&mut self, deadline: Instant) -> io::Result<(usize, M)> {
        let limit = deadline.saturating_duration_since(Instant::now());
        let news = (self.news.recv_timeout(limit)).map_err(|_| io::ErrorKind::TimedOut)?;
        self.understand(news)
    }

    /// Dismisses them, and waits for each to exit with success.
    pub fn finish(mut self) -> io::Result<()> {
        for child in &mut self.children {
            drop(child.stdin.take());
        }
        for index in 0..self.children.len() {
            let status = self.children[index].wait()?;
            if !status.success() {
                return Err(self.failure(index, status));
            }
        }
        Ok(())
    }

    /// Dismisses them, and kills those that have not exited by the deadline.
    pub fn finish_by(mut self, deadline: Instant) {
        for child in &mut self.children {
            drop(child.stdin.take());
        }
        for child in &mut self.children {
            let _ = wait(child, Some(deadline));
        }
    }

    fn understand(&mut self, (index, message): (usize, Option<M>)) -> io::Result<(usize, M)> {
        message
            .map(|message| (index, message))
            .ok_or_else(|| self.ended(index))
    }

    fn ended(&mut self, index: usize) -> io::Error {
        let deadline = self.patience.map(|patience| Instant::now() + patience);
        wait(&mut self.children[index], deadline)
            .map_or_else(|error| error, |status| self.failure(index, status))
    }

    fn failure(&self, index: usize, status: ExitStatus) -> io::Error {
        io::Error::other(format!("{} {index} ended with {status}", self.noun))
    }
}

impl<M> Drop for Workers<M> {
    fn drop(&mut self) {
        // All are killed before any is awaited, so that none reports another's death.
        for child in &mut self.children {
            let _ = child.kill();
        }
        let deadline = self.patience.map(|patience| Instant::now() + patience);
        for child in &mut self.children {
            let _ = wait(child, deadline);
        }
    }
}

fn wait(child: &mut Child, deadline: Option<Instant>) -> io::Result<ExitStatus> {
    let Some(deadline) = deadline else {
        return child.wait();
    };
    while Instant::now() < deadline && child.try_wait()?.is_none() {
        thread::sleep(Duration::from_millis(5));
    }
    child.try_wait()?.ok_or(io::ErrorKind::TimedOut.into())
}

/// In a worker, waits for the parent's next message.
pub fn read<T: DeserializeOwned>() -> io::Result<T> {
    read_unless_dismissed()?.ok_or_else(|| io::Error::other("dismissed before the work was done"))
}

/// In a worker, waits for the parent's next message or for [`Workers::finish`].
pub fn read_unless_dismissed<T: DeserializeOwned>() -> io::Result<Option<T>> {
    let line = io::stdin().lines().next().transpose()?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}

/// In a worker, sends the parent a message.
pub fn write(message: &impl Serialize) -> io::Result<()> {
    let line = format!("{MARK}{}\n", serde_json::to_string(message)?);
    io::stdout().write_all(line.as_bytes())
}

/// In a worker, waits for [`Workers::finish`].
pub fn wait_for_dismissal() -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
