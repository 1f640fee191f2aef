//! Ports, files and scrapers.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::{fs, ptr};

use fabtrace_sink::event::{Outcome, SendComplete};
use fabtrace_testkit::Warnings;
use support::wait_until;

use crate::{Rank, context, promtool_accepts};

#[test]
fn eight_ranks_take_a_port_each_and_remove_their_targets() {
    let dir = tempfile::tempdir().unwrap();
    let taken = TcpListener::bind("127.0.0.2:0").unwrap();
    let first = taken.local_addr().unwrap().to_string();
    let settings = [
        ("FABTRACE_DIR", dir.path().to_str().unwrap()),
        ("FABTRACE_PROMETHEUS_ADDR", &first),
    ];
    let ranks: Vec<_> = (0..8).map(|_| Rank::start(&settings)).collect();
    let addresses: BTreeSet<_> = ranks.iter().map(Rank::address).collect();
    assert!(addresses.len() == 8 && !addresses.contains(&first));
    for rank in &ranks {
        assert_eq!(
            rank.target()["labels"]["pid"],
            std::process::id().to_string()
        );
        rank.expect(&[("messages_total{direction=send}", 0.0)]);
    }
    drop(ranks);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn a_killed_ranks_target_is_refused_and_then_pruned() {
    let rank = Rank::start(&[]);
    let own = rank.target()["labels"]["__param_process"].take();
    let own = format!("GET /metrics?process={}", own.as_str().unwrap());
    assert!(rank.ask(&own).starts_with("HTTP/1.1 200"));
    assert!(
        rank.ask("GET /metrics?process=1")
            .starts_with("HTTP/1.1 410")
    );

    let (dir, stem) = (&rank.context.settings.dir, rank.context.file_stem());
    let host = stem.rsplitn(3, '-').last().unwrap();
    let names = [
        &format!("{host}-1-0000000a"),
        "elsewhere-1-0000000a",
        "mine",
    ];
    let files = names.map(|name| dir.join(format!("{name}.target.json")));
    files.iter().for_each(|file| fs::write(file, "[]").unwrap());
    let _next = Rank::start(&[("FABTRACE_DIR", dir.to_str().unwrap())]);
    assert_eq!(files.map(|file| file.exists()), [false, true, true]);
    assert!(rank.target_path().exists());
}

#[test]
fn the_textfile_follows_the_counts_and_goes_at_the_end() {
    let dir = tempfile::tempdir().unwrap();
    let mut rank = Rank::start(&[
        ("FABTRACE_PROMETHEUS_ADDR", "off"),
        (
            "FABTRACE_PROMETHEUS_TEXTFILE_DIR",
            dir.path().to_str().unwrap(),
        ),
    ]);
    let (bytes, outcome) = (12345, Outcome::Ok);
    rank.emit(
        1,
        SendComplete {
            bytes,
            outcome,
            ..Default::default()
        },
    );
    let path = dir.path().join(rank.context.file_stem() + ".prom");
    let read = || fs::read_to_string(&path).unwrap();
    wait_until("the new count", || read().contains("} 12345\n"));

    let (page, pid) = (read(), format!("pid=\"{}\"", std::process::id()));
    assert!(
        page.lines()
            .all(|line| line.starts_with('#') || line.contains(&pid))
    );
    promtool_accepts(&page);
    assert!(!rank.target_path().exists());
    drop(rank);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn a_sink_that_cannot_start_gives_the_cause_and_the_remedy() {
    const ADDR: &str = "FABTRACE_PROMETHEUS_ADDR";
    let dir = tempfile::tempdir().unwrap();
    let _last_port = TcpListener::bind("127.0.0.3:65535");
    for (variable, value, cause) in [
        (ADDR, "127.0.0.3:65535", "no port up to 65535 is free"),
        (ADDR, "off", "both off"),
        ("FABTRACE_DIR", "/dev/null/x", "Not a directory"),
        (
            "FABTRACE_PROMETHEUS_TEXTFILE_DIR",
            "/dev/null/x",
            "Not a directory",
        ),
    ] {
        let started = fabtrace_prometheus::start(&context(dir.path(), &[(variable, value)]));
        let error = started.err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains(variable), "{error}");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
    }
}

#[test]
fn an_idle_rank_serves_the_same_page_each_time() {
    let rank = Rank::start(&[]);
    assert_eq!(rank.page(), rank.page());
}

#[test]
fn wrong_requests_are_turned_away() {
    let rank = Rank::start(&[]);
    assert!(rank.ask("GET /other").starts_with("HTTP/1.1 404"));
    assert!(rank.ask("POST /metrics").starts_with("HTTP/1.1 501"));
    assert!(rank.ask("HEAD /metrics").ends_with("\r\n\r\n"));
    let mut status = [0; 12];
    let mut with_body = rank.send(b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}");
    with_body.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 501");
    let endless = [&b"GET /"[..], &[b'a'; 20_000]].concat();
    for request in [&[0xff; 20_000], &endless[..]] {
        assert!(rank.send(request).read(&mut [0]).map_or_else(
            |e| e.kind() == io::ErrorKind::ConnectionReset,
            |read| read == 0
        ));
    }
    rank.expect(&[("dropped_scrapes_total", 0.0)]);
}

#[test]
fn scrapers_that_never_read_cost_counted_drops_and_one_warning() {
    let warnings = Warnings::capture();
    let rank = Rank::start(&[]);
    let requests: [&[u8]; 2] = [b"GET /metrics HTTP/1.1\r\n\r\n", b"GET /met"];
    let _stuck: Vec<_> = (0..40).map(|n| rank.send(requests[n % 2])).collect();
    // Sixteen are kept waiting, and a good scrape gets through at once.
    assert!(rank.scrape()["dropped_scrapes_total"] >= 24.0);
    warnings.only(&format!("a scraper of {}", rank.address()));
}

#[test]
fn a_forked_child_does_not_hold_the_port() {
    let rank = Rank::start(&[("FABTRACE_PROMETHEUS_ADDR", "127.0.0.4:0")]);
    let address = rank.address();
    // SAFETY: the child makes only async-signal-safe calls.
    let child = unsafe {
        match libc::fork() {
            0 => {
                libc::sleep(60);
                libc::_exit(0)
            }
            child => child,
        }
    };
    assert!(child > 0);
    rank.stop();
    wait_until("the port to close", || {
        TcpStream::connect(&address).is_err()
    });
    // SAFETY: the id is that of our own child.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, ptr::null_mut(), 0);
    }
}
