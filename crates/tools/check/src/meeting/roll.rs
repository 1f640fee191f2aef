//! The leader's side of the meeting: who has come, and who still answers.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::ensure;
use fabtrace_words as words;
use rustix::process::{Resource, getrlimit};
use socket2::Socket;

use super::line::readable;
use super::{Line, left_until, listen};
use crate::Place;
use crate::messages::{Call, Hello, Reply};

/// How many more connections than hosts may be open. Beyond that, the oldest unknown one goes.
const STRANGERS: usize = 64;
/// Descriptors for all that is not a connection.
const SPARE_DESCRIPTORS: usize = 64;
/// How many refusals are remembered.
const MAX_REFUSALS: usize = 4;

/// Who came, and who left early.
#[derive(Debug, Default)]
pub(crate) struct Attendance {
    pub(crate) joined: BTreeMap<usize, Hello>,
    /// Why each stopped taking part.
    pub(crate) lost: BTreeMap<usize, String>,
    /// Whether any of those said so itself, and so was not cut off.
    pub(crate) some_gave_up: bool,
    /// Why some that came were turned away.
    pub(crate) refusals: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Roll {
    hosts: usize,
    /// When the verdict is due.
    due: Instant,
    listener: Option<Socket>,
    /// Connections that have not said who they are, oldest first.
    newcomers: VecDeque<Line>,
    members: BTreeMap<usize, Line>,
    /// The lost are kept, so that one that was only slow does not end before the verdict.
    benched: Vec<Line>,
    attendance: Attendance,
}

impl Roll {
    /// Starts to listen, unless the host is alone. `own` leads to this host's member.
    pub(crate) fn open(place: &Place, due: Instant, own: Line) -> anyhow::Result<Self> {
        let needed = (place.hosts + STRANGERS + SPARE_DESCRIPTORS) as u64;
        ensure!(
            (getrlimit(Resource::Nofile).current).is_none_or(|limit| limit >= needed),
            "rank 0 needs {needed} descriptors for so many hosts, and `ulimit -Hn` allows fewer"
        );
        Ok(Self {
            hosts: place.hosts,
            due,
            listener: place.meeting.as_ref().map(listen).transpose()?,
            newcomers: [own].into(),
            members: BTreeMap::new(),
            benched: Vec::new(),
            attendance: Attendance::default(),
        })
    }

    pub(crate) fn attendance(&self) -> &Attendance {
        &self.attendance
    }

    /// Lets hosts join until all have or the deadline has passed, and then stops listening.
    pub(crate) fn gather(&mut self, deadline: Instant) -> io::Result<()> {
        while self.members.len() < self.hosts && Instant::now() < deadline {
            let sockets = self.newcomers.iter().map(AsFd::as_fd);
            let sockets = sockets.chain(self.listener.iter().map(AsFd::as_fd));
            let ready = readable(sockets, deadline)?;
            for (mut line, is_ready) in std::mem::take(&mut self.newcomers).into_iter().zip(ready) {
                match if is_ready { line.advance() } else { Ok(None) } {
                    Ok(Some(hello)) => self.admit(hello, line),
                    Ok(None) => self.newcomers.push_back(line),
                    Err(_) => {}
                }
            }
            self.accept();
        }
        self.listener = None;
        self.newcomers.clear();
        Ok(())
    }

    /// Makes a call to each of some members, and gives the answers that `expect` accepts. A member
    /// that gives no such answer by the deadline is lost.
    pub(crate) fn ask<T>(
        &mut self,
        calls: impl IntoIterator<Item = (usize, Call)>,
        deadline: Instant,
        expect: impl Fn(Reply) -> Option<T>,
    ) -> io::Result<BTreeMap<usize, T>> {
        let began = Instant::now();
        let mut waiting = Vec::new();
        for (rank, call) in calls {
            if let Some(mut line) = self.members.remove(&rank) {
                match line.send(&call) {
                    Ok(()) => waiting.push((rank, line)),
                    Err(error) => self.lose(rank, line, error.to_string()),
                }
            }
        }
        let mut answers = BTreeMap::new();
        while !waiting.is_empty() {
            // What has come by the deadline counts, even if this host was too busy to read it.
            let is_late = Instant::now() >= deadline;
            let ready = readable(waiting.iter().map(|(_, line)| line.as_fd()), deadline)?;
            for ((rank, mut line), is_ready) in std::mem::take(&mut waiting).into_iter().zip(ready)
            {
                let why = match if is_ready { line.advance() } else { Ok(None) } {
                    Ok(None) if !is_late => {
                        waiting.push((rank, line));
                        continue;
                    }
                    Ok(None) => {
                        let waited = words::duration(began.elapsed().as_secs_f64());
                        format!("it did not answer for {waited}")
                    }
                    Ok(Some(Reply::Broken(why))) => {
                        self.attendance.some_gave_up = true;
                        why
                    }
                    Ok(Some(reply)) => match expect(reply) {
                        Some(answer) => {
                            answers.insert(rank, answer);
                            self.members.insert(rank, line);
                            continue;
                        }
                        None => "it spoke out of turn".to_owned(),
                    },
                    Err(error) => error.to_string(),
                };
                self.lose(rank, line, why);
            }
        }
        Ok(answers)
    }

    /// Tells all that may still listen how it went.
    pub(crate) fn dismiss(self, healthy: bool) {
        for mut line in self.members.into_values().chain(self.benched) {
            // One that cannot be told ends by its own clock.
            let _ = line.send(&Call::Dismissed { healthy });
        }
    }

    fn accept(&mut self) {
        let room = self.hosts - self.members.len() + STRANGERS;
        if let Some(listener) = &self.listener {
            // A connection that fails here is dialled again.
            let accepted = std::iter::from_fn(|| listener.accept().ok()).take(STRANGERS);
            for line in accepted.filter_map(|(socket, _)| Line::over_tcp(socket).ok()) {
                if self.newcomers.len() >= room {
                    // The first may be this host's own, which cannot dial again.
                    let oldest = usize::from(!self.members.contains_key(&0));
                    self.newcomers.remove(oldest);
                }
                self.newcomers.push_back(line);
            }
        }
    }

    fn admit(&mut self, hello: Hello, mut line: Line) {
        let Hello {
            host, rank, hosts, ..
        } = &hello;
        let refusal = match self.attendance.joined.get(rank) {
            _ if *hosts != self.hosts || rank >= hosts => Some(format!(
                "{host} came as rank {rank} of {hosts} hosts, but rank 0 counts {}",
                self.hosts
            )),
            Some(first) => Some(format!(
                "{host} came as rank {rank}, but so had {}",
                first.host
            )),
            None => None,
        };
        if let Some(why) = refusal {
            let _ = line.send(&Call::Refused(why.clone()));
            self.attendance.refusals.push(why);
            self.attendance.refusals.truncate(MAX_REFUSALS);
        } else if line.send(&Call::Welcome(left_until(self.due))).is_ok() {
            self.members.insert(*rank, line);
            self.attendance.joined.insert(*rank, hello);
        }
    }

    fn lose(&mut self, rank: usize, line: Line, why: String) {
        self.attendance.lost.insert(rank, why);
        self.benched.push(line);
    }
}
