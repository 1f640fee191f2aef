//! Runs a command on the software cards, for trying things by hand.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::Parser;
use soft_efa::{Model, Network};

/// Runs a command on libfabric's efa provider, over EFA cards in software.
#[derive(Debug, Parser)]
struct Arguments {
    /// Play a p4d's cards, which cannot write, and not a p5's
    #[arg(long)]
    p4d: bool,
    /// Have each write with immediate data take a receive
    #[arg(long)]
    no_unsolicited: bool,
    /// How many cards each process has
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=32))]
    cards: u8,
    /// The entries of a send queue, if not as many as a real card's
    #[arg(long)]
    send_depth: Option<u32>,
    /// The least one-way latency, in microseconds
    #[arg(long, default_value_t = 0)]
    latency: u64,
    /// Use this machine's libfabric, and not the tests' libfabric 2
    #[arg(long)]
    system: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn main() -> io::Result<ExitCode> {
    let arguments = Arguments::parse();
    let kind = if arguments.p4d { Model::P4D } else { Model::P5 };
    let model = Model {
        cards: arguments.cards.into(),
        unsolicited: kind.unsolicited && !arguments.no_unsolicited,
        send_depth: arguments.send_depth.unwrap_or(kind.send_depth),
        latency: Duration::from_micros(arguments.latency),
        ..kind
    };
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools/libfabric2");
    let network = Network::start(model, &tools.join("include"))?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    if !arguments.system {
        command.env("LD_LIBRARY_PATH", tools.join("lib"));
    }
    let status = command.envs(network.variables()).status()?;
    eprintln!("soft-efa: {status}; {:?}", network.seen());
    Ok(ExitCode::from(u8::from(!status.success())))
}
