//! The arguments that choose agents and jobs.

use std::path::PathBuf;

use fabtrace_agent::api;
use fabtrace_cluster::{Fleet, HostList, SlurmJob};
use fabtrace_http::{Authority, Client, Token};
use fabtrace_settings::parse;
use fabtrace_sink::event::Process;

/// One job, on this host or on a cluster.
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("hosts").args(["agents", "slurm"]).multiple(true))]
#[command(mut_group("access", |group| group.requires("hosts")))]
pub(crate) struct Whom {
    /// Only the job with this id: its launcher's, or FABTRACE_JOB_ID
    #[arg(long, value_name = "ID", value_parser = job_id)]
    job_id: Option<String>,
    /// Ask these agents: `HOST[:PORT],...`, a Slurm host list, or a DNS name with many addresses
    #[arg(long, value_name = "LIST")]
    agents: Option<HostList>,
    /// Ask the agents on the nodes of this Slurm job, about that job
    #[arg(long, value_name = "JOBID")]
    slurm: Option<String>,
    #[command(flatten)]
    access: Access,
}

/// How agents are asked.
#[derive(Debug, clap::Args)]
#[group(id = "access")]
pub(crate) struct Access {
    /// The port of the agents for which none is given [default: 9470]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// A file with the agents' token
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Speak TLS to the agents, and trust the PEM certificates in this file
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

/// A job's id, cut to the length that its ranks record.
pub(crate) fn job_id(text: &str) -> Result<String, String> {
    let recorded = Process {
        job: parse::tidy(text).into(),
        ..Process::default()
    };
    let id = fabtrace_diagnose::job_id(recorded.job.as_str());
    id.map(str::to_owned)
        .ok_or_else(|| "no job has that id".to_owned())
}

impl Whom {
    /// The job's id if one was chosen, and its agents unless it is on this host.
    pub(crate) fn find(self) -> anyhow::Result<(Option<String>, Option<Fleet>)> {
        let slurm = self.slurm.as_deref().map(SlurmJob::find).transpose()?;
        let (id, hosts) = slurm.map(|job| (job.id, job.hosts)).unzip();
        let fleet = self.agents.or(hosts).map(|hosts| self.access.fleet(&hosts));
        Ok((self.job_id.or(id), fleet.transpose()?))
    }
}

impl Access {
    pub(crate) fn fleet(&self, hosts: &HostList) -> anyhow::Result<Fleet> {
        crate::run::raise_descriptor_limit();
        let client = Client {
            token: self.token_file.as_deref().map(Token::load).transpose()?,
            authority: self.tls_ca.as_deref().map(Authority::load).transpose()?,
        };
        Ok(Fleet::new(hosts, self.port.unwrap_or(api::PORT), client)?)
    }
}
