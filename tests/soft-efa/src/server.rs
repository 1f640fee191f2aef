//! The thread that takes the processes' commands and drives the wire.

use std::io::{self, Read};
use std::sync::Mutex;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
use socket2::Socket;

use crate::lock;
use crate::protocol::{Command, MAX_WORDS};
use crate::wire::Wire;

#[derive(Debug)]
struct Client {
    socket: Socket,
    host: usize,
}

/// Serves until the listener is shut down.
pub(crate) fn serve(listener: &Socket, wire: &Mutex<Wire>) -> io::Result<()> {
    let mut clients: Vec<Client> = Vec::new();
    let mut due: Option<Instant> = None;
    loop {
        let sockets = clients.iter().map(|client| &client.socket);
        let waits = [listener].into_iter().chain(sockets);
        let mut waits: Vec<_> = waits.map(|it| PollFd::new(it, PollFlags::IN)).collect();
        let patience = due.map(|due| due.saturating_duration_since(Instant::now()));
        let patience = patience.and_then(|patience| patience.try_into().ok());
        rustix::io::retry_on_intr(|| poll(&mut waits, patience.as_ref()))?;
        let events: Vec<_> = waits.iter().map(PollFd::revents).collect();
        if events[0].contains(PollFlags::HUP) {
            return Ok(());
        }

        let wire = &mut *lock(wire);
        let mut are_idle = events[1..].iter().map(PollFlags::is_empty);
        clients.retain(|client| are_idle.next() == Some(true) || client.obey(wire));
        if !events[0].is_empty() {
            let (socket, _) = listener.accept()?;
            socket.set_nonblocking(true)?;
            let pid = socket_peercred(&socket)?.pid.as_raw_pid().cast_unsigned();
            // A process that has died since it connected needs no cards.
            clients.extend((wire.cards.plug_in(pid).ok()).map(|host| Client { socket, host }));
        }
        due = wire.step(Instant::now());
    }
}

impl Client {
    /// Carries out the commands that have come, and says whether the process is still there.
    fn obey(&self, wire: &mut Wire) -> bool {
        loop {
            let mut words = [[0; 8]; MAX_WORDS];
            match (&self.socket).read(words.as_flattened_mut()) {
                Ok(1..) => self.carry_out(Command::parse(&words.map(u64::from_ne_bytes)), wire),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                Ok(0) | Err(_) => break,
            }
        }
        for queue in wire.cards.unplug(self.host) {
            wire.destroy_queue(queue);
        }
        false
    }

    fn carry_out(&self, command: Command, wire: &mut Wire) {
        let cards = &mut wire.cards;
        match command {
            Command::Describe => return self.answer(&cards.model.words(cards.subnet, self.host)),
            Command::Register(region) => return self.answer(&[cards.register(self.host, region)]),
            Command::CreateQueue { card, layout } => {
                return self.answer(&[cards.create_queue(card, layout)]);
            }
            Command::Post(work) => return wire.post(work),
            Command::ReportFull => return cards.seen.full_send_queues += 1,
            Command::Deregister { key } => cards.deregister(self.host, key),
            Command::AddPeer { card, peer } => *cards.handles(card, peer) += 1,
            Command::RemovePeer { card, peer } => *cards.handles(card, peer) -= 1,
            Command::SetQueue {
                queue,
                key,
                retries,
            } => cards.set_queue(queue, key, retries),
            Command::DestroyQueue(queue) => wire.destroy_queue(queue),
        }
        self.answer(&[0]);
    }

    fn answer(&self, words: &[u64]) {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        // If the process has died, the next read says so.
        let _ = self.socket.send(&bytes);
    }
}
