//! The server and its client, over real sockets.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use fabtrace_control::{Host, Reply, Server, Switch, Switchboard};
use fabtrace_dispatch::{Collector, Context, Hub};
use fabtrace_settings::Loaded;

const PATIENCE: Duration = Duration::from_secs(30);
const HOUR: Option<Duration> = Some(Duration::from_secs(3600));
const MOMENT: Option<Duration> = Some(Duration::from_millis(20));

struct Board {
    hub: Arc<Hub>,
    /// Held by a test to keep the server busy.
    gate: Mutex<()>,
}

impl Switchboard for Board {
    fn switch(&self, sink: &str, on: bool) -> Result<(), String> {
        drop(self.gate.lock().unwrap());
        assert_ne!(sink, "panics");
        if sink == "unknown" {
            return Err("no such sink".into());
        }
        self.hub.detach(sink, Instant::now());
        if on {
            self.hub.attach(sink, Arc::new(Collector::default()));
        }
        Ok(())
    }
}

fn serve(dir: &Path, rank: i32) -> (Server, Arc<Board>) {
    let variables = [("FABTRACE_RUN_DIR", dir.to_str().unwrap())];
    let mut context = Context::new(&Loaded::from_vars(variables));
    context.process.rank = rank;
    let (hub, gate) = (Arc::clone(&context.hub), Mutex::default());
    let board = Arc::new(Board { hub, gate });
    (Server::start(&context, board.clone()).unwrap(), board)
}

fn order(sinks: &[&str], on: bool, lasting: Option<Duration>) -> Option<Switch> {
    let sinks = sinks.iter().map(|&sink| sink.to_owned()).collect();
    Some(Switch { sinks, on, lasting })
}

fn ask(dir: &Path, switch: Option<Switch>) -> Reply {
    let answers = Host::open(dir).unwrap().ask(|_| true, switch, PATIENCE);
    let [answer] = answers.unwrap().try_into().unwrap();
    answer.reply.unwrap()
}

/// Each sink's name, whether it is on, and whether that is for a time.
fn states(reply: &Reply) -> Vec<(&str, bool, bool)> {
    let sinks = reply.sinks.iter();
    Vec::from_iter(sinks.map(|sink| (&*sink.name, sink.on, sink.seconds_left.is_some())))
}

fn wait_for_sinks(board: &Board, count: usize) {
    support::wait_until("the timer", || board.hub.sinks().len() == count);
}

fn sockets(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn only_the_chosen_ranks_are_switched_however_deep_the_folder() {
    let temp = tempfile::tempdir().unwrap();
    let dir = temp.path().join("long".repeat(50));
    let servers = [10, 2, -1].map(|rank| serve(&dir, rank));
    let host = Host::open(&dir).unwrap();
    let log_on = order(&["log"], true, None);
    host.ask(|target| target.rank == Some(2), log_on, PATIENCE)
        .unwrap();

    let answers = host.ask(|_| true, None, PATIENCE).unwrap().into_iter();
    let seen = Vec::from_iter(answers.map(|a| (a.target.rank, a.reply.unwrap().sinks.len())));
    assert_eq!(seen, [(None, 0), (Some(2), 1), (Some(10), 0)]);
    drop(servers);
    assert_eq!(sockets(&dir), [] as [PathBuf; 0]);
}

#[test]
fn a_switch_for_a_time_is_undone_with_no_client() {
    let dir = tempfile::tempdir().unwrap();
    let (_server, board) = serve(dir.path(), 0);
    let reply = ask(dir.path(), order(&["log"], true, MOMENT));
    assert_eq!(states(&reply), [("log", true, true)]);
    wait_for_sinks(&board, 0);

    ask(dir.path(), order(&["log"], true, None));
    let reply = ask(dir.path(), order(&["log"], false, MOMENT));
    assert_eq!(states(&reply), [("log", false, true)]);
    wait_for_sinks(&board, 1);
}

#[test]
fn later_orders_shorten_or_cancel_a_timer_and_never_end_a_lasting_sink() {
    let dir = tempfile::tempdir().unwrap();
    let (_server, board) = serve(dir.path(), 0);
    ask(dir.path(), order(&["log"], true, HOUR));
    ask(dir.path(), order(&["log"], true, MOMENT));
    wait_for_sinks(&board, 0);

    for (lasting, timed) in [(HOUR, true), (None, false), (MOMENT, false)] {
        let reply = ask(dir.path(), order(&["log"], true, lasting));
        assert_eq!(states(&reply), [("log", true, timed)]);
    }
}

#[test]
fn a_sink_that_fails_does_not_keep_the_others_off() {
    let dir = tempfile::tempdir().unwrap();
    let _server = serve(dir.path(), 0);
    let reply = ask(dir.path(), order(&["unknown", "panics", "log"], true, HOUR));
    assert_eq!(reply.errors, ["no such sink", "the panics sink panicked"]);
    assert_eq!(states(&reply), [("log", true, true)]);
}

#[test]
fn the_socket_is_private_and_bad_requests_get_a_reason() {
    let dir = tempfile::tempdir().unwrap();
    let _server = serve(dir.path(), 0);
    let [path] = sockets(dir.path()).try_into().unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    let endless = "x".repeat(66_000);
    for (request, reason) in [
        ("hello\n", "cannot read the request"),
        ("{\"version\":2}\n", "speaks version 2"),
        (&endless, "too long"),
        ("{", "timed out"),
    ] {
        let (mut stream, mut reply) = (UnixStream::connect(&path).unwrap(), String::new());
        stream.write_all(request.as_bytes()).unwrap();
        BufReader::new(stream).read_line(&mut reply).unwrap();
        assert!(reply.contains(reason), "{reply}");
    }
    assert_eq!(ask(dir.path(), None), Reply::default());
}

#[test]
fn an_order_whose_client_gave_up_is_not_carried_out_later() {
    let dir = tempfile::tempdir().unwrap();
    let (_server, board) = serve(dir.path(), 0);
    let [path] = sockets(dir.path()).try_into().unwrap();
    let gate = board.gate.lock().unwrap();
    let mut first = UnixStream::connect(path).unwrap();
    let request = r#"{"version":1,"switch":{"sinks":["first"],"on":true}}"#;
    writeln!(first, "{request}").unwrap();

    let (host, late) = (
        Host::open(dir.path()).unwrap(),
        order(&["late"], true, None),
    );
    let mut answers = host.ask(|_| true, late, Duration::from_millis(50)).unwrap();
    let error = answers.remove(0).reply.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    drop(gate);
    assert_eq!(states(&ask(dir.path(), None)), [("first", true, false)]);
}

#[test]
fn the_sockets_of_ended_processes_are_pruned() {
    let dir = tempfile::tempdir().unwrap();
    let leftover = dir.path().join("7.0.00000000.sock");
    drop(UnixListener::bind(&leftover).unwrap());
    let _server = serve(dir.path(), 1);
    assert!(!leftover.exists());
}
