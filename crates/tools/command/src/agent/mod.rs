//! `fabtrace agent`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use fabtrace_agent::{Agent, Scope, api};
use fabtrace_http::{Identity, Server, Token};
use fabtrace_settings::{Loaded, parse};

use crate::service;

/// Serve this host's ranks to `diagnose`, `top` and `watch` on other hosts
///
/// It serves summaries of the ranks that run and of those that have ended, and takes their Python
/// stacks when they stall. As root it sees the jobs of every user and container. With
/// FABTRACE_RUN_DIR set, it serves only that folder. It only reads.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fabtrace agent                                            on loopback
  fabtrace agent --listen 0.0.0.0:9470 --token-file token   for the cluster
  fabtrace agent --listen 0.0.0.0:9470 --token-file token --tls-cert cert.pem --tls-key key.pem")]
pub(crate) struct Args {
    #[command(flatten)]
    serving: Serving,
    /// Take clues for an agent
    #[arg(long, hide = true, exclusive = true)]
    as_helper: bool,
}

/// How an agent is reached.
#[derive(Debug, clap::Args)]
#[group(id = "serving")]
pub(crate) struct Serving {
    /// The agent's address. Any but loopback needs --token-file [default: 127.0.0.1:9470]
    #[arg(long, value_name = "ADDR", value_parser = parse::address)]
    listen: Option<SocketAddr>,
    /// A file with the token that clients must show
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Speak TLS, with this PEM certificate
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// What findings call this machine [default: its host name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
}

/// An agent whose files have been read, and that has yet to listen.
#[derive(Debug)]
pub(crate) struct Prepared {
    address: SocketAddr,
    token: Option<Token>,
    identity: Option<Identity>,
    node: String,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.as_helper {
        return Ok(fabtrace_agent::help().map(|()| ExitCode::SUCCESS)?);
    }
    let prepared = args.serving.prepare()?;
    service::prepare();
    let scope = Loaded::from_env()
        .settings
        .run_dir
        .map_or(Scope::Host, Scope::Folder);
    // This name holds even after the file was replaced by a later release.
    let helper = ["/proc/self/exe", "agent", "--as-helper"].map(OsString::from);
    Err(prepared.start(scope, helper.into())?.wait().into())
}

impl Serving {
    pub(crate) fn prepare(self) -> anyhow::Result<Prepared> {
        let address = self
            .listen
            .unwrap_or((Ipv4Addr::LOCALHOST, api::PORT).into());
        ensure!(
            self.token_file.is_some() || address.ip().to_canonical().is_loopback(),
            "other hosts can reach {address}, so the agent needs --token-file"
        );
        let identity = self.tls_cert.zip(self.tls_key);
        let host = || {
            rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned()
        };
        Ok(Prepared {
            address,
            token: self.token_file.as_deref().map(Token::load).transpose()?,
            identity: identity
                .map(|(cert, key)| Identity::load(&cert, &key))
                .transpose()?,
            node: self
                .node
                .filter(|node| !node.is_empty())
                .unwrap_or_else(host),
        })
    }
}

impl Prepared {
    pub(crate) fn start(self, scope: Scope, helper: Vec<OsString>) -> io::Result<Agent> {
        let mut server = Server::bind(self.address)?;
        (server.token, server.identity) = (self.token, self.identity);
        let (node, address) = (self.node, server.address()?);
        let _ = writeln!(
            io::stderr(),
            "fabtrace: the agent of {node} listens on {address}"
        );
        Ok(Agent::start(server, node, scope, helper))
    }
}
