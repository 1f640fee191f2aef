//! Hosts with EFA cards in software, under libfabric's real efa provider.

use std::ffi::OsString;
use std::ops::Deref;
use std::process::Command;
use std::{env, thread};

use soft_efa::{Model, Network};

use crate::{Child, Job, libfabric2, limit};

/// Which libfabric drives the cards.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Libfabric {
    /// This machine's. If that is 1.17, it emulates writes on every card.
    System,
    /// The tests' own libfabric 2.
    Second,
}

/// The cards of a test. Each process that gets [`variables`](Self::variables) is a host.
#[derive(Debug)]
pub struct Efa {
    network: Network,
    is_p4d: bool,
    /// For `LD_LIBRARY_PATH`.
    library: Option<OsString>,
}

impl Efa {
    /// A p5's cards, with send queues so short that the tests fill them.
    pub const P5: Model = Model {
        send_depth: 16,
        ..Model::P5
    };
    /// The same, where a write with immediate data takes a receive.
    pub const P5_SOLICITED: Model = Model {
        unsolicited: false,
        ..Self::P5
    };
    /// A p4d's cards, with short queues in both directions.
    pub const P4D: Model = Model {
        send_depth: 16,
        receive_depth: 64,
        ..Model::P4D
    };

    /// Starts them, or skips loudly without libfabric 2, which brings rdma-core's headers.
    pub fn start(model: Model, libfabric: Libfabric) -> Option<Self> {
        let second = libfabric2()?;
        let network = Network::start(model, &second.with_file_name("include"));
        Some(Self {
            network: network.expect("the cards start"),
            is_p4d: model.part == Model::P4D.part,
            library: (libfabric == Libfabric::Second).then(|| second.into()),
        })
    }

    /// What a process needs to use them, with what `fabtrace run` would supply.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        let supplied = [
            ("FI_MR_CACHE_MAX_COUNT", "0"),
            ("FI_EFA_RX_COPY_UNEXP", "0"),
            ("FI_EFA_FORK_SAFE", "1"),
        ];
        let reads = self.is_p4d.then_some(("FI_EFA_USE_DEVICE_RDMA", "1"));
        let library = self.library.clone().map(|it| ("LD_LIBRARY_PATH", it));
        (self.network.variables().into_iter())
            .chain((supplied.into_iter().chain(reads)).map(|(name, value)| (name, value.into())))
            .chain(library)
    }

    /// Gives each rank cards of its own.
    pub fn place(&self, job: Job) -> Job {
        (self.variables()).fold(job, |job, (name, value)| job.env(name, value))
    }

    /// Runs other tests of this test binary, chosen by these `arguments`, with their ranks on the cards.
    #[track_caller]
    pub fn rerun(&self, arguments: &[&str], more: &[(&str, &str)]) {
        let word = |(name, value): (_, OsString)| format!("{name}={}", value.display());
        let words = Vec::from_iter(self.variables().map(word)).join(" ");
        let mut tests = Command::new(env::current_exe().expect("the test binary has a path"));
        tests.args(arguments).env("TEST_ENV", words);
        let mut child = Child::spawn(tests.envs(more.iter().copied()));
        let report = child.finish_within(10 * limit()).success().stdout;
        assert!(!report.contains(" 0 passed"), "{report}");
    }
}

impl Deref for Efa {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

impl Drop for Efa {
    fn drop(&mut self) {
        let seen = self.seen();
        assert!(seen.overruns == 0 || thread::panicking(), "{seen:?}");
    }
}
