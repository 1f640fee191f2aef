//! Diagnoses every job of a cluster, again and again.
//!
//! Each round calls the roll, which costs the agents little. The `board` sorts the ranks into
//! groups, each `group` says when it is due a diagnosis, and each job's `case` turns those into findings that are raised once and cleared once.
//! A change is logged, shown in the `metrics`, and followed by saved `evidence` and the operator's
//! `command`.

mod board;
mod case;
mod command;
mod evidence;
mod group;
mod log;
mod metrics;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use fabtrace_agent::api::Filter;
use fabtrace_http::Server;

use self::board::{Board, Key};
use self::case::{Change, Opinion};
use self::command::Runner;
use self::log::Line;
use self::metrics::Metrics;
use crate::fleet::{Heard, Hearing};
use crate::{Error, Fleet};

/// The time from one roll call to the next.
const ROUND: Duration = Duration::from_secs(2);
/// Slowness is judged over the grace, and over at least this long.
const RECENT: Duration = Duration::from_secs(30);
/// How often an agent that answers the roll call is asked for its summaries, before we do without.
const ATTEMPTS: u32 = 3;

/// When a fault is a finding, and for how long.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    /// For how long a job may stand still, or seem slow.
    pub grace: Duration,
    /// How often a job that works is diagnosed.
    pub interval: Duration,
    /// For how long a finding outlives its job.
    pub linger: Duration,
}

/// What to do about a finding.
#[derive(Debug, Clone)]
pub struct Actions {
    /// Where its evidence goes.
    pub dir: PathBuf,
    /// A program and its arguments, or nothing.
    pub command: Vec<OsString>,
}

struct Watch {
    fleet: Fleet,
    board: Board,
    recent: Duration,
    dir: PathBuf,
    runner: Option<Runner>,
    metrics: Metrics,
    /// The nodes whose agents are silent.
    silent: BTreeSet<String>,
}

/// Keeps watch for ever, and serves the metrics on `server`.
pub fn run(
    fleet: Fleet,
    server: Server,
    rules: Rules,
    actions: Actions,
) -> Result<Infallible, Error> {
    evidence::prepare(&actions.dir)?;
    let address = server.address()?;
    let mut watch = Watch {
        fleet,
        board: Board::new(rules),
        recent: rules.grace.max(RECENT),
        dir: actions.dir,
        runner: Runner::start(actions.command)?,
        metrics: Metrics::serve(server)?,
        silent: BTreeSet::new(),
    };
    Line::Started { address }.write();
    loop {
        let began = Instant::now();
        watch.make_round();
        thread::sleep(ROUND.saturating_sub(began.elapsed()));
    }
}

impl Watch {
    fn make_round(&mut self) {
        // Silent agents are logged one by one.
        let _ = self.fleet.call_roll();
        self.log_agents();
        let began = Instant::now();
        let is_cut_off = self.fleet.is_cut_off();
        let ranks = self.fleet.ranks().map(|heard| match heard.hearing {
            Hearing::Lost if is_cut_off => Heard {
                hearing: Hearing::Unusable,
                ..heard
            },
            _ => heard,
        });
        for alert in self.board.hear(began, ranks) {
            Line::Cleared(&alert).write();
        }
        self.show();
        // The most urgent come first, and the rest wait for the next round.
        for key in self.board.due(began) {
            self.review(&key);
            if began.elapsed() >= ROUND {
                break;
            }
        }
    }

    fn log_agents(&mut self) {
        let silences = self.fleet.silences();
        for silence in silences.iter().filter(|it| !self.silent.contains(&it.node)) {
            let (node, why) = (&silence.node, &silence.why);
            Line::AgentSilent { node, why }.write();
        }
        let silent = BTreeSet::from_iter(silences.into_iter().map(|it| it.node));
        for node in self.silent.difference(&silent) {
            Line::AgentBack { node }.write();
        }
        self.silent = silent;
    }

    fn review(&mut self, key: &Key) {
        let (job_id, user) = (&key.job_id, key.user);
        let gathered = self.fleet.gather(&Filter {
            job_id: Some(job_id.clone()),
            user: Some(user),
        });
        let group = self.board.group(key);
        let diagnose = AssertUnwindSafe(|| gathered.collection.diagnose_all(self.recent));
        // An agent that is only busy must not make its host look lost.
        let reports = match gathered.failed.first() {
            Some(silence) if group.failures < ATTEMPTS => Err(silence.sentence()),
            _ => catch_unwind(diagnose).map_err(|_| "The diagnosis failed.".to_owned()),
        };
        let reports = match reports {
            Ok(reports) => reports,
            Err(why) => {
                if group.failures == 0 {
                    Line::Undiagnosed { job_id, why: &why }.write();
                }
                group.failures = group.failures.saturating_add(1);
                return group.try_again(Instant::now());
            }
        };
        if gathered.failed.is_empty() {
            group.failures = 0;
        }
        let changes = group.judge(Instant::now(), reports.iter().map(Opinion::of).collect());
        self.show();
        for (at, change) in changes {
            match change {
                Change::Cleared(alert) => Line::Cleared(&alert).write(),
                Change::Raised(alert) => {
                    let save = |report| evidence::save(&self.dir, &alert, report, &gathered.files);
                    let saved = reports.get(at).map(save).transpose();
                    let evidence = saved.as_ref().ok().and_then(Option::as_deref);
                    let error = saved.as_ref().err();
                    Line::Raised {
                        alert: &alert,
                        evidence: evidence.map(|it| it.display().to_string()),
                        error: error.map(ToString::to_string),
                    }
                    .write();
                    self.runner.iter().for_each(|it| it.run(&alert, evidence));
                }
            }
        }
    }

    fn show(&self) {
        let agents = [
            ("answering", Hearing::Answered),
            ("absent", Hearing::Absent),
            ("unusable", Hearing::Unusable),
            ("lost", Hearing::Lost),
        ];
        let agents = agents.map(|(state, hearing)| (state, self.fleet.count(hearing)));
        self.metrics
            .show(self.board.alerts(), agents, self.board.running());
    }
}
