//! The thread that answers `fabtrace ctl`.

use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use fabtrace_dispatch::Context;
use fabtrace_guest::fork::{self, Private};
use fabtrace_guest::{lock, spawn};
use fabtrace_rundir::RunDir;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::geteuid;

use crate::door::Door;
use crate::message::{self, Request, VERSION};
use crate::switches::Switches;
use crate::{Reply, Switchboard, peer, socket};

/// How long one client may hold up the next, and how long `stop` waits for a switch under way.
const PATIENCE: Duration = Duration::from_secs(2);
/// The pause after a failure that may last, such as a lack of descriptors.
const BACK_OFF: Duration = Duration::from_millis(100);
/// How often to check that the socket is still in the run folder.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Empty once the server has stopped, so that its thread does not put the socket back.
type SharedDoor = Arc<Mutex<Option<Door>>>;

/// Answers `fabtrace ctl` for this process, until it is stopped or dropped.
#[derive(Debug)]
pub struct Server(Mutex<Option<Running>>);

#[derive(Debug)]
struct Running {
    door: SharedDoor,
    stop: Arc<Private<OwnedFd>>,
    ended: mpsc::Receiver<()>,
}

impl Server {
    /// Starts to listen, on a thread of its own.
    pub fn start(context: &Context, switchboard: Arc<dyn Switchboard>) -> io::Result<Self> {
        let dir = RunDir::create(&fabtrace_rundir::locate(&context.settings))?;
        socket::prune(&dir);
        let stop = Arc::new(Private::open(|| eventfd(0, EventfdFlags::CLOEXEC))?);
        let (door, listener) = Door::open(dir, context.process)?;
        let door = Arc::new(Mutex::new(Some(door)));
        let (ending, ended) = mpsc::channel();
        let server = Self(Mutex::new(Some(Running {
            door: Arc::clone(&door),
            stop: Arc::clone(&stop),
            ended,
        })));
        let switches = Switches::new(context, switchboard);
        spawn("fabtrace-ctl", move || {
            serve(listener, &door, &stop, switches);
            drop(ending);
        })?;
        Ok(server)
    }

    /// Removes the socket and ends the thread. In a forked child it does nothing.
    pub fn stop(&self) {
        if fork::in_child() {
            return;
        }
        if let Some(running) = lock(&self.0).take() {
            *lock(&running.door) = None;
            // A thread that is stuck is left behind.
            let _ = rustix::io::write(&**running.stop, &1_u64.to_ne_bytes());
            let _ = running.ended.recv_timeout(PATIENCE);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

fn serve(
    mut listener: Private<UnixListener>,
    door: &SharedDoor,
    stop: &OwnedFd,
    mut switches: Switches,
) {
    loop {
        if let Some(anew) = lock(door).as_mut().and_then(Door::restore) {
            listener = anew;
        }
        let until_timer = switches.next_timer().map(|at| at - Instant::now());
        let timeout = Timespec::try_from(until_timer.unwrap_or(LOOK_AGAIN).min(LOOK_AGAIN)).ok();
        let mut watched = [
            PollFd::new(stop, PollFlags::IN),
            PollFd::new(&*listener, PollFlags::IN),
        ];
        if poll(&mut watched, timeout.as_ref()).is_err() {
            thread::sleep(BACK_OFF);
        }
        if !watched[0].revents().is_empty() {
            return;
        }
        switches.run_timers();
        match Private::open(|| listener.accept().map(|(stream, _)| stream)) {
            // A client that breaks off, or is not one, concerns only itself.
            Ok(stream) => _ = converse(&stream, &mut switches),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => thread::sleep(BACK_OFF),
        }
    }
}

fn converse(stream: &UnixStream, switches: &mut Switches) -> io::Result<()> {
    if peer::user(stream)? != geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let refusal = |why: String| Reply {
        errors: vec![why],
        ..Reply::default()
    };
    let reply = match message::receive(stream, Instant::now() + PATIENCE) {
        // It gave up while this process was stopped, and told its user that nothing was switched.
        _ if has_left(stream)? => return Ok(()),
        Ok(Request {
            version: VERSION,
            switch,
        }) => switches.answer(switch.as_ref()),
        Ok(Request { version, .. }) => refusal(format!(
            "the command speaks version {version} and the process {VERSION}; use the `fabtrace` \
             that came with its library"
        )),
        Err(error) => refusal(format!("cannot read the request: {error}")),
    };
    message::send(stream, &reply, Instant::now() + PATIENCE)
}

fn has_left(stream: &UnixStream) -> io::Result<bool> {
    let mut watched = [PollFd::new(stream, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default()))?;
    Ok(watched[0].revents().contains(PollFlags::HUP))
}
