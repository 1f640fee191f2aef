//! What an agent is asked, and what it answers. `docs/reference/agent.md` describes it.

use fabtrace_diagnose::Pulse;
use fabtrace_http::{Reply, Request, StatusCode};
use serde::{Deserialize, Serialize};

/// The port that agents listen on by default.
pub const PORT: u16 = 9470;
/// The version of [`Roll`].
pub const VERSION: u32 = 1;

/// What can be asked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Question {
    /// A [`Roll`], as JSON.
    Ranks,
    /// A file of summaries.
    Summaries(Filter),
    /// The dumps of the ranks' tables, each after its length as 32 bits.
    Tables(Filter),
}

/// Which ranks. The default is all.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Filter {
    /// Those of jobs with this id. It is empty for jobs that have none.
    pub job_id: Option<String>,
    /// Those of this user.
    pub user: Option<u32>,
}

/// An agent's ranks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Roll {
    /// [`VERSION`]. Fields may be added without a new one.
    pub version: u32,
    /// What the agent calls its machine.
    #[serde(default)]
    pub node: String,
    /// Those that run, and the latest that have ended.
    #[serde(default)]
    pub ranks: Vec<Pulse>,
}

impl Question {
    /// Its path and query.
    pub fn target(&self) -> (&'static str, Vec<(&'static str, String)>) {
        let (path, filter) = match self {
            Self::Ranks => return ("/v1/ranks", Vec::new()),
            Self::Summaries(filter) => ("/v1/summaries", filter),
            Self::Tables(filter) => ("/v1/tables", filter),
        };
        let job_id = filter.job_id.clone().map(|id| ("job_id", id));
        let user = filter.user.map(|user| ("user", user.to_string()));
        (path, job_id.into_iter().chain(user).collect())
    }

    pub(crate) fn of(request: &Request) -> Result<Self, Reply> {
        let user = request.parameter("user").map(|it| it.parse()).transpose();
        let filter = Filter {
            job_id: request.parameter("job_id"),
            user: user.map_err(|_| Reply::refusal(StatusCode::BAD_REQUEST, "user is a number"))?,
        };
        let all = [
            Self::Ranks,
            Self::Summaries(filter.clone()),
            Self::Tables(filter),
        ];
        let why = "this agent serves /v1/ranks, /v1/summaries and /v1/tables";
        (all.into_iter().find(|it| it.target().0 == request.path()))
            .ok_or_else(|| Reply::refusal(StatusCode::NOT_FOUND, why))
    }
}

impl Filter {
    /// Whether it lets this rank through.
    pub fn admits(&self, pulse: &Pulse) -> bool {
        self.job_id.as_ref().is_none_or(|id| *id == pulse.job_id)
            && self.user.is_none_or(|user| user == pulse.user)
    }
}

/// Puts dumps one after another.
pub(crate) fn join_dumps(dumps: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let framed = dumps.map(|dump| [&(dump.len() as u32).to_le_bytes(), &dump[..]].concat());
    framed.flatten().collect()
}

/// Takes them apart, unless the last is cut short.
pub fn split_dumps(mut bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let mut dumps = Vec::new();
    while !bytes.is_empty() {
        let (length, rest) = bytes.split_first_chunk()?;
        let (dump, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        dumps.push(dump);
        bytes = rest;
    }
    Some(dumps)
}
