//! Learns from the launcher's variables which host this is, and where the hosts meet.

use std::fmt;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

/// The port after torchrun's default.
const DEFAULT_PORT: u16 = 29501;
/// No job is larger, whatever a variable claims.
const MAX_HOSTS: usize = 1 << 16;

/// What was given by hand. Each takes the place of the launcher's variable.
#[derive(Debug, Clone, Default)]
pub struct Flags {
    /// `--rank`.
    pub rank: Option<usize>,
    /// `--hosts`.
    pub hosts: Option<usize>,
    /// `--meet`, as `HOST` or `HOST:PORT`.
    pub meet: Option<String>,
}

/// This host's place in the check.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place {
    /// Its number, from 0.
    pub rank: usize,
    /// How many hosts there are.
    pub hosts: usize,
    /// Where rank 0 listens, unless it is alone.
    pub meeting: Option<Meeting>,
}

/// Where rank 0 listens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Meeting {
    /// Its name or address.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl fmt::Display for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

impl Place {
    /// Reads the flags, and for what they leave open the variables that `lookup` gives.
    pub fn find(flags: &Flags, lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variables = Variables(&lookup);
        let launcher = Launcher::of(&variables);
        let (rank_name, size_name) = launcher.names(&variables);
        let given = |flag, name: &'static str, value: Option<usize>| match value {
            Some(value) => Ok(Some((flag, value))),
            None => (variables.number(name)).map(|value| value.map(|value| (name, value))),
        };
        let rank = given("--rank", rank_name, flags.rank)?;
        let size = given("--hosts", size_name, flags.hosts)?;
        let ((rank_name, rank), (size_name, hosts)) = match (rank, size) {
            (Some(rank), Some(size)) => (rank, size),
            (None, None) if flags.meet.is_some() => bail!("--meet needs --rank and --hosts"),
            (None, None | Some((_, 1))) => ((rank_name, 0), (size_name, 1)),
            (None, Some((name, hosts))) => {
                bail!("{name} is {hosts}, but this host has no rank: set {rank_name} or --rank")
            }
            (Some((name, rank)), None) => {
                bail!("{name} is {rank}, but of how many hosts? Set {size_name} or --hosts")
            }
        };
        ensure!(
            (1..=MAX_HOSTS).contains(&hosts),
            "{size_name} is {hosts}, and must be from 1 to {MAX_HOSTS}"
        );
        ensure!(
            rank < hosts,
            "{rank_name} is {rank}, but {size_name} is {hosts}, and ranks count from 0"
        );
        if flags.rank.is_none() {
            ensure_one_per_host(&variables)?;
        }
        let meeting = (hosts > 1).then(|| launcher.meeting(&variables, flags.meet.as_deref()));
        Ok(Self {
            rank,
            hosts,
            meeting: meeting.transpose()?,
        })
    }
}

/// The ports that libfabric is told to use, and that a firewall can therefore be expected to pass.
pub(crate) fn open_ports(
    lookup: &dyn Fn(&str) -> Option<String>,
) -> Result<Option<RangeInclusive<u16>>> {
    let variables = Variables(lookup);
    let low = variables.number("FI_TCP_PORT_LOW_RANGE")?;
    let high = variables.number("FI_TCP_PORT_HIGH_RANGE")?;
    Ok(match (low.unwrap_or(0), high.unwrap_or(0)) {
        (low, high) if high == 0 || high < low => None,
        (low, high) => Some(low..=high),
    })
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        let value = self.0(name)?;
        let value = fabtrace_settings::parse::tidy(&value);
        (!value.is_empty()).then(|| value.to_owned())
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            (text.parse().ok()).with_context(|| format!("{name}={text:?} is not a valid number"))
        };
        self.text(name).map(parse).transpose()
    }
}

#[derive(Clone, Copy)]
enum Launcher {
    /// torchrun, whatever sets the same variables, or none at all.
    Torch,
    Slurm,
}

impl Launcher {
    /// torchrun may itself run under `srun`. A batch script has `SLURM_PROCID` too, but is no step.
    fn of(variables: &Variables<'_>) -> Self {
        let is_set = |name| variables.text(name).is_some();
        if !is_set("RANK") && (is_set("SLURM_STEP_NODELIST") || is_set("SLURM_STEP_ID")) {
            Self::Slurm
        } else {
            Self::Torch
        }
    }

    /// The variables that hold the rank and the number of ranks.
    fn names(self, variables: &Variables<'_>) -> (&'static str, &'static str) {
        const IN_STEP: &str = "SLURM_STEP_NUM_TASKS";
        match self {
            Self::Torch => ("RANK", "WORLD_SIZE"),
            Self::Slurm if variables.text(IN_STEP).is_some() => ("SLURM_PROCID", IN_STEP),
            Self::Slurm => ("SLURM_PROCID", "SLURM_NTASKS"),
        }
    }

    fn meeting(self, variables: &Variables<'_>, by_hand: Option<&str>) -> Result<Meeting> {
        let needed = |name| {
            variables.text(name).with_context(|| {
                format!("{name} is not set, so the hosts cannot find rank 0: set it, or --meet")
            })
        };
        let (host, port) = match (by_hand, self) {
            (Some(text), _) => split_port(text)
                .with_context(|| format!("--meet {text:?} is neither HOST nor HOST:PORT"))?,
            (None, Self::Torch) => (unbracketed(&needed("MASTER_ADDR")?).to_owned(), None),
            // `SLURM_LAUNCH_NODE_IPADDR` is where `srun` runs, which is often a login node.
            (None, Self::Slurm) => {
                let list = needed("SLURM_STEP_NODELIST")?;
                let first = first_node(&list)
                    .with_context(|| format!("SLURM_STEP_NODELIST={list:?} is no list of nodes"))?;
                (first, None)
            }
        };
        let port = port.map_or_else(|| default_port(variables), Ok)?;
        Ok(Meeting { host, port })
    }
}

/// Two ranks on one host would pass each other's tests without using a wire. Both launchers are
/// asked, since a task of `srun` may be given torchrun's variables.
fn ensure_one_per_host(variables: &Variables<'_>) -> Result<()> {
    if let Some(local @ 2..) = variables.number::<usize>("LOCAL_WORLD_SIZE")? {
        bail!(
            "LOCAL_WORLD_SIZE is {local}, but the check runs once on each host: give torchrun \
             --nproc-per-node 1"
        );
    }
    let tasks = variables.number::<usize>(Launcher::Slurm.names(variables).1)?;
    match tasks.zip(variables.number::<usize>("SLURM_STEP_NUM_NODES")?) {
        Some((tasks, nodes)) if nodes < tasks => bail!(
            "the step has {tasks} tasks and SLURM_STEP_NUM_NODES is {nodes}, but the check runs \
             once on each host: give srun --ntasks={nodes} --ntasks-per-node=1"
        ),
        _ => Ok(()),
    }
}

fn default_port(variables: &Variables<'_>) -> Result<u16> {
    if let Some(open) = open_ports(variables.0)? {
        return Ok(*open.end());
    }
    // torchrun's own store holds `MASTER_PORT`.
    Ok(match variables.number::<u16>("MASTER_PORT")? {
        Some(u16::MAX) => u16::MAX - 1,
        Some(port @ 1..) => port + 1,
        Some(0) | None => DEFAULT_PORT,
    })
}

fn split_port(text: &str) -> Option<(String, Option<u16>)> {
    let is_bare = unbracketed(text).parse::<Ipv6Addr>().is_ok();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !is_bare => (host, Some(port.parse().ok().filter(|&it| it != 0)?)),
        _ => (text, None),
    };
    (!host.is_empty()).then(|| (unbracketed(host).to_owned(), port))
}

fn unbracketed(host: &str) -> &str {
    let inside = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    inside.unwrap_or(host)
}

/// The first name in a list such as `rack[2-3]-gpu[07,09-12],spare`.
fn first_node(list: &str) -> Option<String> {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let (plain, tail) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        name += plain;
        let Some(tail) = tail.strip_prefix('[') else {
            return (!name.is_empty()).then_some(name);
        };
        let (numbers, after) = tail.split_once(']')?;
        name += numbers.split([',', '-']).next()?;
        rest = after;
    }
}
