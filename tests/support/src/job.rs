//! Starting ranks, from the test's side.

use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::process::Command;
use std::{env, fs, process, thread};

use crate::rank::{ARGUMENT, BOARD, RANKS, VERSION};
use crate::{Board, Child, Finished, Rank, Sandbox, limit, wait};

/// What the ranks of one test do.
#[derive(Debug)]
pub struct Program {
    test: String,
}

impl Program {
    /// In a rank, runs `body` and exits. In the test, gives the means to start ranks.
    ///
    /// Call it once, on the test's own thread. Ranks run whatever comes before it too.
    pub fn new(body: impl FnOnce(&Rank)) -> Self {
        if let Some(rank) = Rank::from_environment() {
            body(&rank);
            process::exit(0);
        }
        let test = thread::current().name().map(str::to_owned);
        Self {
            test: test.expect("the harness names a test's thread after it"),
        }
    }

    /// Prepares a run of `ranks` processes, in a sandbox of its own.
    pub fn job(&self, ranks: usize) -> Job {
        Job {
            test: self.test.clone(),
            ranks: vec![Launch::default(); ranks],
            sandbox: Sandbox::new(),
        }
    }
}

/// A run that has not started.
#[derive(Debug)]
#[must_use]
pub struct Job {
    test: String,
    ranks: Vec<Launch>,
    sandbox: Sandbox,
}

#[derive(Debug, Clone, Default)]
struct Launch {
    variables: Vec<(OsString, OsString)>,
    wrapper: Vec<OsString>,
}

impl Job {
    /// Its sandbox.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// Sets a variable for every rank.
    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        (0..self.ranks.len()).fold(self, |job, rank| job.rank_env(rank, name, &value))
    }

    /// Sets a variable for one rank.
    pub fn rank_env(mut self, rank: usize, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.ranks[rank]
            .variables
            .push((name.into(), value.as_ref().into()));
        self
    }

    /// Sets what [`Rank::argument`] gives.
    pub fn argument(self, value: impl ToString) -> Self {
        self.env(ARGUMENT, value.to_string())
    }

    /// Sets the ABI version of one rank's [`Rank::plugin`], which is otherwise the newest.
    pub fn version(self, rank: usize, version: u32) -> Self {
        self.rank_env(rank, VERSION, version.to_string())
    }

    /// Starts one rank under another program, such as `ip netns exec NAME` or `valgrind`.
    pub fn wrap(mut self, rank: usize, words: &[impl AsRef<OsStr>]) -> Self {
        self.ranks[rank].wrapper = words.iter().map(|word| word.as_ref().into()).collect();
        self
    }

    /// Starts the ranks.
    pub fn start(self) -> Running {
        let board = Board(self.sandbox.path().join("board"));
        fs::create_dir(&board.0).expect("the board can be made");
        let spawn = |rank| Child::spawn(self.command(rank).env(BOARD, &board.0));
        let children = (0..self.ranks.len()).map(spawn).collect();
        Running {
            children,
            board,
            sandbox: self.sandbox,
        }
    }

    /// Starts the ranks and asserts that all succeed. The result keeps the sandbox.
    #[track_caller]
    pub fn run(self) -> Running {
        let mut running = self.start();
        running.succeed();
        running
    }

    fn command(&self, rank: usize) -> Command {
        let Launch { variables, wrapper } = &self.ranks[rank];
        let mut words = wrapper.clone();
        let inner = env::var("TEST_WRAPPER").unwrap_or_default();
        words.extend(inner.split_whitespace().map(OsString::from));
        words.push(
            env::current_exe()
                .expect("the test binary has a path")
                .into(),
        );
        let mut command = self.sandbox.command(&words[0]);
        command
            .args(&words[1..])
            .args([&self.test, "--exact", "--nocapture", "--quiet"])
            .arg("--include-ignored")
            .env("RANK", rank.to_string())
            .env(RANKS, self.ranks.len().to_string())
            .env("NCCL_DEBUG", "WARN")
            .envs(variables.iter().cloned());
        command
    }
}

/// Ranks that were started, with their sandbox. Dropping it kills those that are left.
#[derive(Debug)]
pub struct Running {
    children: Vec<Child>,
    board: Board,
    sandbox: Sandbox,
}

impl Running {
    /// One rank's process.
    pub fn rank(&mut self, rank: usize) -> &mut Child {
        &mut self.children[rank]
    }

    /// Publishes a value to the ranks.
    pub fn put(&self, key: &str, value: impl AsRef<[u8]>) {
        self.board.put(key, value);
    }

    /// Waits for a value from a rank, unless one fails first.
    #[track_caller]
    pub fn get(&mut self, key: &str) -> Vec<u8> {
        let value = wait::within(2 * limit(), || {
            let failed = self.first_failure();
            self.board
                .peek(key)
                .or_else(|| failed.map(|why| panic!("{why}, before {key}")))
        });
        value.unwrap_or_else(|| panic!("no rank gave {key} in time"))
    }

    /// Waits for every rank, and fails as soon as one does.
    #[track_caller]
    pub fn succeed(&mut self) -> Vec<Finished> {
        wait::within(2 * limit(), || {
            let ended = self
                .children
                .iter_mut()
                .all(|child| child.status().is_some());
            (ended || self.first_failure().is_some()).then_some(())
        })
        .expect("the ranks end in time");
        assert_eq!(self.first_failure(), None);
        self.children
            .iter_mut()
            .map(|child| child.finish().success())
            .collect()
    }

    /// A rank killed by the test has not failed; one that crashed has.
    fn first_failure(&mut self) -> Option<String> {
        use std::os::unix::process::ExitStatusExt;
        self.children
            .iter_mut()
            .enumerate()
            .find_map(|(rank, child)| {
                let status = child.status()?;
                let killed = status.signal() == Some(crate::Signal::KILL.as_raw());
                (!status.success() && !killed).then(|| format!("rank {rank} ended with {status}"))
            })
    }
}

impl Deref for Running {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}
