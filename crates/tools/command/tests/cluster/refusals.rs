//! What an agent refuses of its clients, and a client of its agents.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{fs, thread};

use support::{Child, Finished, Sandbox, program};

use crate::rig::{Agent, TOKEN, leave_records, rest_of};

#[track_caller]
fn assert_refused(done: &Finished, why: &str) {
    assert!(
        done.status.code() == Some(2) && done.stderr.contains(why),
        "{done:?}"
    );
}

#[track_caller]
fn assert_diagnosed(done: &Finished) {
    assert!(
        done.status.code() == Some(1) && done.stdout.starts_with("Rank 2 "),
        "{done:?}"
    );
}

#[test]
fn only_the_right_token_is_admitted() {
    let sandbox = Sandbox::new();
    leave_records(&sandbox);
    let saved_by_notepad = format!("\u{feff}{TOKEN}\r\n");
    for (name, text) in [
        ("token", TOKEN),
        ("same", &saved_by_notepad),
        ("wrong", &TOKEN.repeat(2)),
        ("short", "abc"),
    ] {
        fs::write(sandbox.path().join(name), text).unwrap();
    }
    let agent = Agent::start(&sandbox, &["--token-file=token"]);
    let with = |file: &str| agent.ask(&sandbox, &["diagnose", "--token-file", file]);
    assert_diagnosed(&with("same"));
    assert_refused(&with("wrong"), "401 Unauthorized: the token is wrong");
    assert_refused(
        &with("short"),
        "cannot use short as a token: it must hold one word of 16",
    );
    assert_refused(
        &with("absent"),
        "cannot use absent as a token: No such file",
    );
    assert_refused(
        &agent.ask(&sandbox, &["top"]),
        "a token is needed; give --token-file",
    );
}

#[test]
fn an_address_that_others_reach_needs_a_token() {
    let sandbox = Sandbox::new();
    for words in [
        &["agent", "--listen=0.0.0.0:0"][..],
        &["run", "--agent", "--listen=[::]:0", "--", "touch", "ran"],
    ] {
        let mut apart = sandbox.command("unshare");
        let done = Child::run(
            apart
                .args(["--map-root-user", "--net"])
                .arg(support::command())
                .args(words),
        );
        assert_refused(&done, "so the agent needs --token-file");
    }
    assert!(!sandbox.path().join("ran").exists());
}

#[test]
fn tls_needs_the_right_authority_and_name() {
    let (Some(openssl), sandbox) = (program("openssl"), Sandbox::new()) else {
        return;
    };
    leave_records(&sandbox);
    let make = |name: &str, more: &str| {
        let words = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -out {name}.pem -keyout {name}.key {more}"
        );
        Child::run(sandbox.command(&openssl).args(words.split_whitespace())).success();
    };
    make("ours", "");
    make("theirs", "");
    make(
        "agent",
        "-CA ours.pem -CAkey ours.key -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
    );
    let mismatched = [
        "agent",
        "--listen=127.0.0.1:0",
        "--tls-cert=agent.pem",
        "--tls-key=ours.key",
    ];
    assert_refused(
        &Child::run(&mut sandbox.fabtrace(&mismatched)),
        "cannot use ours.key as the certificate's key",
    );

    let mut agent = Agent::start(&sandbox, &["--tls-cert=agent.pem", "--tls-key=agent.key"]);
    assert_refused(
        &agent.ask(&sandbox, &["diagnose", "--tls-ca=ours.pem"]),
        "not valid for name",
    );
    agent.address = agent.address.replace("127.0.0.1", "localhost");
    assert_diagnosed(&agent.ask(&sandbox, &["diagnose", "--tls-ca=ours.pem"]));
    assert_refused(
        &agent.ask(&sandbox, &["diagnose", "--tls-ca=theirs.pem"]),
        "UnknownIssuer",
    );
    assert_refused(
        &agent.ask(&sandbox, &["diagnose", "--tls-ca=ours.key"]),
        "it holds none",
    );
    assert_refused(
        &agent.ask(&sandbox, &["diagnose"]),
        "if it uses TLS, give --tls-ca",
    );
}

#[test]
fn slow_clients_are_told_so_and_hold_up_nobody() {
    let sandbox = Sandbox::new();
    leave_records(&sandbox);
    let agent = Agent::start(&sandbox, &[]);
    let dawdle = |_| {
        let mut stream = agent.connect();
        stream.write_all(b"GET /v1/ra").unwrap();
        stream
    };
    let slow = Vec::from_iter((0..100).map(dawdle));
    assert_diagnosed(&agent.ask(&sandbox, &["diagnose"]));
    let replies = Vec::from_iter(slow.into_iter().map(rest_of));
    assert!(
        replies[0].contains("503") && replies[0].contains("too many clients"),
        "{replies:?}"
    );
    assert!(
        replies[99].contains("408") && replies[99].contains("within 5 s"),
        "{replies:?}"
    );
}

#[test]
fn wrong_requests_are_told_why() {
    let agent = Agent::start(&Sandbox::new(), &[]);
    let large = format!("GET /v1/ranks HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(9000));
    for (request, why) in [
        (
            "POST /v1/ranks HTTP/1.1\r\ncontent-length: 999999999\r\n\r\n",
            "only GET is served",
        ),
        (
            "GET /v2/ranks HTTP/1.1\r\n\r\n",
            "this agent serves /v1/ranks",
        ),
        (
            "GET /v1/tables?user=me HTTP/1.1\r\n\r\n",
            "user is a number",
        ),
        (&large, "431 Request Header Fields Too Large"),
        ("hello\r\n\r\n", "400 Bad Request"),
    ] {
        let reply = agent.send(request);
        assert!(reply.contains(why), "{reply}");
    }
}

/// What `diagnose` says of an agent that gives `roll` and then `summaries`. Each is a body, and how
/// many bytes are announced and never sent.
fn against(roll: (&[u8], usize), summaries: (&[u8], usize)) -> Finished {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let replies = [roll, summaries].map(|(body, lost)| {
        let head = format!(
            "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n",
            body.len() + lost
        );
        [head.as_bytes(), body].concat()
    });
    thread::spawn(move || {
        for (reply, stream) in replies.iter().zip(listener.incoming().flatten()) {
            BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .find(String::is_empty);
            let _ = (&stream).write_all(reply);
        }
    });
    Child::run(&mut Sandbox::new().fabtrace(&["diagnose", "--agents", &address]))
}

#[test]
fn oversized_cut_and_newer_replies_are_refused_by_name() {
    let roll = br#"{"version": 1, "node": "mock", "ranks": [{"job_id": "7", "a later field": 1}]}"#;
    let sample = "crates/analysis/diagnose/tests/formats/summaries-v1.ftsum";
    let whole = fs::read(support::repository().join(sample)).unwrap();
    let (mut newer, mut damaged) = (whole.clone(), whole.clone());
    newer[8] = 2;
    damaged[200] ^= 1;
    let huge = vec![b' '; (64 << 20) + 1];

    assert_eq!(against((roll, 0), (&whole, 0)).status.code(), Some(1));
    for (summaries, why) in [
        ((&whole[..], 1), "its reply is cut short"),
        ((&whole[..whole.len() - 4], 0), "since it is cut short"),
        (
            (&newer, 0),
            "it has format version 2, and this release reads up to 1",
        ),
        ((&damaged, 0), "since it is damaged"),
        ((b"<html>", 0), "it does not hold fabtrace's summaries"),
        ((&huge, 0), "larger than the limit of 64 MiB"),
    ] {
        assert_refused(&against((roll, 0), summaries), why);
    }
    for (roll, why) in [
        ((&roll[..], 1), "its reply is cut short"),
        (
            (br#"{"version": 2, "ranks": 7}"#, 0),
            "its reply has version 2, and this release reads up to 1",
        ),
        ((b"<html>", 0), "its reply is not an agent's"),
    ] {
        assert_refused(&against(roll, (b"", 0)), why);
    }
}
