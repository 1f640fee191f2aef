//! The agents that a list names, and what each last said.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabtrace_agent::api::{self, Filter, Question, Roll};
use fabtrace_diagnose::{Collection, Packed, Pulse, Silence};
use fabtrace_http::{Client, Failure};
use fabtrace_records::Recording;
use tokio::net::lookup_host;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

use crate::{Error, HostList};

/// How long an agent has for a roll call, and how many are called at once.
const TO_ROLL: (Duration, usize) = (Duration::from_secs(3), 2048);
/// The same for its records, which take more time and far more memory.
const TO_FETCH: (Duration, usize) = (Duration::from_secs(20), 32);
const TO_RESOLVE: Duration = Duration::from_secs(5);
const RESOLVE_EVERY: Duration = Duration::from_secs(15);
/// An agent that is silent, and whose name no longer leads to it, is forgotten after this long.
const REMEMBERED: Duration = Duration::from_secs(1800);
const MAX_TABLES_BYTES: u64 = 64 << 20;
/// How many reasons are given when no agent answers.
const REASONS: usize = 5;

/// Some agents, which are asked all at once.
#[derive(Debug)]
pub struct Fleet {
    names: Vec<(String, u16)>,
    client: Arc<Client>,
    runtime: Option<Runtime>,
    agents: BTreeMap<Target, Agent>,
    resolved: Option<Instant>,
}

/// One address of one name. A name that leads nowhere has none.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    name: (String, u16),
    address: Option<SocketAddr>,
}

#[derive(Debug)]
struct Agent {
    /// What it calls its machine. Until it has answered: its name, or its address if it shares that.
    node: String,
    /// Its ranks, and when it gave them.
    heard: Option<(Vec<Pulse>, Instant)>,
    /// Why it did not answer the last roll call.
    trouble: Option<Trouble>,
    is_listed: bool,
}

#[derive(Debug, Clone)]
struct Trouble {
    hearing: Hearing,
    why: String,
}

/// What came of asking an agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hearing {
    Answered,
    /// Its host is up, and nothing listens. Agents that run inside jobs come and go.
    Absent,
    /// Something answered, and was of no use.
    Unusable,
    /// Not even its host answered.
    Lost,
}

/// One rank, as its agent last gave it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Heard<'a> {
    pub(crate) pulse: &'a Pulse,
    pub(crate) node: &'a str,
    pub(crate) hearing: Hearing,
}

/// What the agents gave of some ranks.
#[derive(Debug, Default)]
pub(crate) struct Gathered {
    pub(crate) collection: Collection,
    /// The same as files of summaries.
    pub(crate) files: Vec<Vec<u8>>,
    /// The agents that answered the roll call, and then gave nothing.
    pub(crate) failed: Vec<Silence>,
}

impl Fleet {
    /// `port` is that of the hosts that name none.
    pub fn new(hosts: &HostList, port: u16, client: Client) -> Result<Self, Error> {
        Ok(Self {
            names: hosts.with_port(port),
            client: Arc::new(client),
            runtime: Some(fabtrace_http::runtime()?),
            agents: BTreeMap::new(),
            resolved: None,
        })
    }

    /// Asks every agent how its ranks are. It fails only if none answers.
    pub fn call_roll(&mut self) -> Result<(), Error> {
        if self.resolved.is_none_or(|at| at.elapsed() >= RESOLVE_EVERY) {
            self.resolve();
            self.resolved = Some(Instant::now());
        }
        let rolls = self.ask(self.agents.keys(), Question::Ranks, read_roll);
        for (target, roll) in rolls {
            let agent = self.agents.get_mut(&target).expect("it was asked");
            agent.trouble = roll.as_ref().err().cloned();
            if let Ok(Roll { node, ranks, .. }) = roll {
                (agent.node, agent.heard) = (node, Some((ranks, Instant::now())));
            }
        }
        // An agent's pod comes back under another address.
        let answering = BTreeSet::from_iter(self.answering().map(|(_, it)| it.node.clone()));
        self.agents.retain(|_, agent| {
            let is_recent = (agent.heard.as_ref()).is_some_and(|(_, at)| at.elapsed() < REMEMBERED);
            let is_replaced = agent.trouble.is_some() && answering.contains(&agent.node);
            agent.heard.take_if(|_| is_replaced);
            agent.is_listed || (is_recent && !is_replaced)
        });
        match answering.is_empty() {
            true => Err(Error::Unanswered(
                self.silences()
                    .iter()
                    .take(REASONS)
                    .map(Silence::sentence)
                    .collect(),
            )),
            false => Ok(()),
        }
    }

    /// How many agents the last roll call left this way.
    pub(crate) fn count(&self, hearing: Hearing) -> usize {
        self.agents
            .values()
            .filter(|it| it.hearing() == hearing)
            .count()
    }

    /// Whether more hosts were lost in the middle of a job than can be reached. The fault is then likely
    /// to be on our side.
    pub(crate) fn is_cut_off(&self) -> bool {
        let lost = self
            .agents
            .values()
            .filter(|it| it.hearing() == Hearing::Lost);
        let busy = lost.filter(|it| it.pulses().any(|pulse| !pulse.has_ended()));
        busy.count() > self.count(Hearing::Answered) + self.count(Hearing::Absent)
    }

    /// Those that did not answer the last roll call.
    pub(crate) fn silences(&self) -> Vec<Silence> {
        let silent = self.agents.values();
        silent
            .filter_map(|it| Some(it.silence(it.trouble.as_ref()?)))
            .collect()
    }

    /// Every rank that is known.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = Heard<'_>> {
        self.agents.values().flat_map(|agent| {
            let (node, hearing) = (agent.node.as_str(), agent.hearing());
            agent.pulses().map(move |pulse| Heard {
                pulse,
                node,
                hearing,
            })
        })
    }

    /// Fetches the summaries of some ranks, from the agents that had any at the last roll call.
    pub(crate) fn gather(&self, filter: &Filter) -> Gathered {
        let read = |bytes: &[u8]| match Collection::parse(bytes) {
            Ok(collection) => Ok((collection, bytes.to_vec())),
            Err(refusal) => Err(format!("its reply was refused, since {refusal}")),
        };
        let mut gathered = Gathered::default();
        let question = Question::Summaries(filter.clone());
        for (target, reply) in self.ask(self.holding(filter), question, read) {
            match reply {
                Ok((collection, file)) => {
                    gathered.collection.extend(collection);
                    gathered.files.push(file);
                }
                Err(why) => gathered.failed.push(self.agents[&target].silence(&why)),
            }
        }
        // One that is known to have had none of these ranks says nothing of them.
        let mut silences = [self.silences(), gathered.failed.clone()].concat();
        silences.retain_mut(|silence| {
            silence
                .ranks
                .iter_mut()
                .for_each(|it| it.retain(|pulse| filter.admits(pulse)));
            silence.ranks.as_ref().is_none_or(|ranks| !ranks.is_empty())
        });
        if !silences.is_empty() {
            gathered
                .files
                .push(Packed::join(silences.iter().cloned().map(Packed::silence)));
            gathered.collection.add_silences(silences);
        }
        gathered
    }

    /// The tables of some ranks, and a sentence on each agent that gave none.
    pub fn tables(&self, filter: &Filter) -> (Vec<Recording>, Vec<String>) {
        let read = |bytes: &[u8]| {
            let dumps = api::split_dumps(bytes).ok_or("its reply is cut short")?;
            let tables = dumps
                .iter()
                .map(|it| Recording::from_dump(it, MAX_TABLES_BYTES));
            let tables = tables.collect::<Result<Vec<_>, _>>();
            tables.map_err(|refusal| format!("its reply was refused, since {refusal}"))
        };
        let (mut all, mut silences) = (Vec::new(), self.silences());
        for (target, reply) in
            self.ask(self.holding(filter), Question::Tables(filter.clone()), read)
        {
            match reply {
                Ok(tables) => all.extend(tables),
                Err(why) => silences.push(self.agents[&target].silence(&why)),
            }
        }
        // Two addresses may lead to one agent.
        all.sort_by_key(|it| it.process.process);
        all.dedup_by_key(|it| it.process.process);
        (all, silences.iter().map(Silence::sentence).collect())
    }

    fn answering(&self) -> impl Iterator<Item = (&Target, &Agent)> {
        self.agents
            .iter()
            .filter(|(_, agent)| agent.trouble.is_none())
    }

    fn holding(&self, filter: &Filter) -> impl Iterator<Item = &Target> {
        let holding = self
            .answering()
            .filter(|(_, it)| it.pulses().any(|pulse| filter.admits(pulse)));
        holding.map(|(target, _)| target)
    }

    /// Asks the targets that have an address, and has `read` make sense of each reply.
    fn ask<'a, T: Send + 'static>(
        &self,
        targets: impl Iterator<Item = &'a Target>,
        question: Question,
        read: fn(&[u8]) -> Result<T, String>,
    ) -> Vec<(Target, Result<T, Trouble>)> {
        let is_roll = question == Question::Ranks;
        let (limit, at_once) = if is_roll { TO_ROLL } else { TO_FETCH };
        let shared = Arc::new((Semaphore::new(at_once), question.target()));
        let ask = |target: &Target| {
            let (target, address) = (target.clone(), target.address?);
            let (client, shared) = (Arc::clone(&self.client), Arc::clone(&shared));
            Some(async move {
                let (turns, (path, query)) = &*shared;
                let _turn = turns.acquire().await;
                let reply = match client
                    .get((&target.name.0, address), (path, query), limit)
                    .await
                {
                    Ok(bytes) if is_roll => read(&bytes),
                    Ok(bytes) => (spawn_blocking(move || read(&bytes)).await)
                        .unwrap_or_else(|_| Err("its reply could not be read".to_owned())),
                    Err(failure) => return (target, Err(failure.into())),
                };
                let hearing = Hearing::Unusable;
                (target, reply.map_err(|why| Trouble { hearing, why }))
            })
        };
        self.all(targets.filter_map(ask))
    }

    fn all<T: Send + 'static>(
        &self,
        tasks: impl Iterator<Item = impl Future<Output = T> + Send + 'static>,
    ) -> Vec<T> {
        let runtime = self
            .runtime
            .as_ref()
            .expect("it is taken only when this is dropped");
        runtime.block_on(async { JoinSet::from_iter(tasks).join_all().await })
    }

    fn resolve(&mut self) {
        let found = self.all(self.names.iter().cloned().map(|name| async move {
            let addresses = addresses(&name).await;
            (name, addresses)
        }));
        let known = BTreeSet::from_iter(
            self.agents
                .keys()
                .filter_map(|it| it.address.map(|_| it.name.clone())),
        );
        // If its name server is down, a host is still where it was.
        let lost = BTreeSet::from_iter(
            found
                .iter()
                .filter(|(_, it)| it.is_err())
                .map(|(name, _)| name),
        );
        for (target, agent) in &mut self.agents {
            agent.is_listed &= lost.contains(&target.name);
        }
        for (name, addresses) in found.clone() {
            let mut list = |address, node, trouble| {
                let (name, heard) = (name.clone(), None);
                let agent = Agent {
                    node,
                    heard,
                    trouble,
                    is_listed: true,
                };
                self.agents
                    .entry(Target { name, address })
                    .or_insert(agent)
                    .is_listed = true;
            };
            match addresses.as_deref() {
                Ok(&[one]) => list(Some(one), name.0.clone(), None),
                Ok(many) => many
                    .iter()
                    .for_each(|it| list(Some(*it), it.ip().to_string(), None)),
                Err(why) if !known.contains(&name) => list(
                    None,
                    name.0.clone(),
                    Some(Trouble {
                        hearing: Hearing::Lost,
                        why: why.clone(),
                    }),
                ),
                Err(_) => {}
            }
        }
    }
}

impl Drop for Fleet {
    /// A name server that does not answer must not hold up our exit.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Agent {
    fn pulses(&self) -> impl Iterator<Item = &Pulse> {
        self.heard.iter().flat_map(|(pulses, _)| pulses)
    }

    fn hearing(&self) -> Hearing {
        (self.trouble.as_ref()).map_or(Hearing::Answered, |it| it.hearing)
    }

    fn silence(&self, trouble: &Trouble) -> Silence {
        let ago = self.heard.as_ref().map(|(_, at)| at.elapsed());
        Silence {
            node: self.node.clone(),
            why: trouble.why.clone(),
            heard: crate::now() - ago.unwrap_or_default().as_secs_f64(),
            ranks: self.heard.as_ref().map(|(pulses, _)| pulses.clone()),
        }
    }
}

impl From<Failure> for Trouble {
    fn from(failure: Failure) -> Self {
        let hearing = match &failure {
            Failure::Unreachable(_, error) if error.kind() == ErrorKind::ConnectionRefused => {
                Hearing::Absent
            }
            Failure::Unreachable(..) => Hearing::Lost,
            _ => Hearing::Unusable,
        };
        let why = failure.to_string();
        Self { hearing, why }
    }
}

/// Those of one family, since a host that has both is still one host.
async fn addresses((host, port): &(String, u16)) -> Result<Vec<SocketAddr>, String> {
    let found = timeout(TO_RESOLVE, lookup_host((host.as_str(), *port))).await;
    let found = found.map_err(|_| "its name was not resolved in time".to_owned())?;
    let all = BTreeSet::from_iter(found.map_err(|error| error.to_string())?);
    let has_ipv4 = all.iter().any(SocketAddr::is_ipv4);
    Ok(all
        .into_iter()
        .filter(|it| it.is_ipv4() == has_ipv4)
        .collect())
}

fn read_roll(bytes: &[u8]) -> Result<Roll, String> {
    #[derive(serde::Deserialize)]
    struct Head {
        version: u32,
    }
    let not_ours = |error| format!("its reply is not an agent's: {error}");
    match serde_json::from_slice(bytes).map_err(not_ours)? {
        Head {
            version: ..=api::VERSION,
        } => serde_json::from_slice(bytes).map_err(not_ours),
        Head { version } => Err(format!(
            "its reply has version {version}, and this release reads up to {}; use a later fabtrace",
            api::VERSION
        )),
    }
}
