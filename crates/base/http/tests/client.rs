//! Hosts that vanish, and servers that are only slow.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use fabtrace_http::{Client, Failure, runtime};
use socket2::{SockFilter, SockRef};

const LIMIT: Duration = Duration::from_secs(60);

/// Asserts that the fetch ends for another reason than its limit.
fn fetch(listener: &TcpListener) -> Result<Vec<u8>, Failure> {
    let (client, began) = (Client::default(), Instant::now());
    let host = ("localhost", listener.local_addr().unwrap());
    let page = (runtime().unwrap()).block_on(client.get(host, ("/", &[]), LIMIT));
    assert!(began.elapsed() < LIMIT, "{page:?}");
    page.map(Vec::from)
}

/// Has the kernel drop all that comes for a socket, with no answer.
fn vanish(socket: SockRef<'_>) {
    const RETURN: u16 = 0x06;
    (socket.attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)])).unwrap();
}

fn take_request(listener: &TcpListener) -> TcpStream {
    let (stream, _) = listener.accept().unwrap();
    let mut lines = BufReader::new(&stream).lines();
    assert!(lines.any(|line| line.unwrap().is_empty()));
    stream
}

#[test]
fn a_host_that_has_vanished_is_not_waited_for() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    vanish((&listener).into());
    let page = fetch(&listener);
    assert!(matches!(page, Err(Failure::Unreachable(..))), "{page:?}");
}

#[test]
fn a_host_that_vanishes_before_its_reply_has_ended_is_not_waited_for() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for begun in ["", "HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nla"] {
        thread::scope(|scope| {
            let server = scope.spawn(|| {
                let mut stream = take_request(&listener);
                stream.write_all(begun.as_bytes()).unwrap();
                vanish((&stream).into());
                stream
            });
            let page = fetch(&listener);
            assert!(matches!(page, Err(Failure::Vanished)), "{page:?}");
            server.join().unwrap();
        });
    }
}

#[test]
fn a_busy_server_on_a_host_that_answers_is_waited_for() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut stream = take_request(&listener);
            thread::sleep(Duration::from_secs(5));
            write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nlate").unwrap();
        });
        assert_eq!(fetch(&listener).unwrap(), b"late");
    });
}
