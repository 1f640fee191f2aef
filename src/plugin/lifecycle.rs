//! `init` and `finalize`, and who has called them.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use fabtrace_guest::lock;
use fabtrace_transport::Key;
use nccl_abi::ProfilerCallback;

use super::{Error, Kind, Session, Token, connections, devices};

/// What a communicator asks of its connections.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Client {
    pub(crate) traffic_class: Option<u8>,
    pub(crate) profiler: Option<ProfilerCallback>,
    /// Whether that callback crashes on a step that the profiler was not told of.
    pub(crate) needs_started_steps: bool,
}

impl PartialEq for Client {
    fn eq(&self, other: &Self) -> bool {
        let address = |client: &Self| client.profiler.map(|callback| callback as usize);
        self.traffic_class == other.traffic_class && address(self) == address(other)
    }
}

#[derive(Default)]
struct Clients {
    /// By context. The versions that have none, and never finalize, are under `None`.
    open: HashMap<Option<Token>, (Client, Session)>,
    contexts_made: u64,
}

static CLIENTS: LazyLock<Mutex<Clients>> = LazyLock::new(Mutex::default);

/// Starts the plugin for a host that will never finalize it.
pub(crate) fn init_for_ever(session: &Session, mut client: Client) -> Result<(), Error> {
    devices::start(session.context())?;
    let open = &mut lock(&CLIENTS).open;
    // Two copies of NCCL cannot be told apart, and one's callback may crash on the other's steps.
    if open.get(&None).is_some_and(|(other, _)| *other != client) {
        client.profiler = None;
    }
    open.insert(None, (client, session.clone()));
    Ok(())
}

/// Starts the plugin for one communicator, and returns its context.
pub(crate) fn init(session: &Session, client: Client) -> Result<Token, Error> {
    devices::start(session.context())?;
    let mut clients = lock(&CLIENTS);
    clients.contexts_made += 1;
    let context = Token::new(Kind::Context, 0, Key::from_bits(clients.contexts_made));
    clients
        .open
        .insert(Some(context), (client, session.clone()));
    Ok(context)
}

/// Ends a context. After the last one, whatever the host left open is closed.
pub(crate) fn finalize(context: Token) -> Result<(), Error> {
    let mut clients = lock(&CLIENTS);
    let (_, session) = clients
        .open
        .remove(&Some(context))
        .ok_or_else(stale_context)?;
    // The lock keeps a new communicator from starting meanwhile.
    if clients.open.is_empty() {
        connections::close_all();
        devices::start_over();
    }
    drop(clients);
    drop(session);
    Ok(())
}

/// The client of a context, or with `None` the one that has no context.
pub(crate) fn client(context: Option<Token>) -> Result<Client, Error> {
    let client = lock(&CLIENTS).open.get(&context).map(|&(client, _)| client);
    client.ok_or_else(|| context.map_or(Error::NotStarted, |_| stale_context()))
}

fn stale_context() -> Error {
    Error::invalid("the context is not open: it was finalized, or it never existed")
}
