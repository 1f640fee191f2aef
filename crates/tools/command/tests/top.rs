//! `fabtrace top`: its figures over real traffic, and its screen in a real terminal.
#![cfg(feature = "recorder")]

use std::fs;

use fabtrace_records::Recording;
use fabtrace_sink::event::{
    CommOpen, ConnOpen, Direction, Func, OpStart, Process, Rail, RailLost, RailRestored,
    RailReweighted, RecvStart,
};
use fabtrace_sink::{Event, Record};
use serde_json::Value;
use support::{Child, Program, Sandbox, recv_checked, send_filled, wait_for, wait_until};

const HOSTILE: &str = "a\x1b[2J\x07\nb";
const SPELLED: &str = r"a\u{1b}[2J\u{7}\nb";

/// Ranks that have waited 40 s in a collective, and whose every name is hostile.
fn hostile_ranks(count: i32) -> Sandbox {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.run_dir()).unwrap();
    let (direction, func) = (Direction::Recv, Func::AllReduce);
    for rank in 0..count {
        let events: [Event; _] = [
            Process {
                rank,
                host: HOSTILE.into(),
                ..<_>::default()
            }
            .into(),
            CommOpen {
                name: HOSTILE.into(),
                ..<_>::default()
            }
            .into(),
            ConnOpen {
                direction,
                peer_rank: 7,
                peer_host: HOSTILE.into(),
                ..<_>::default()
            }
            .into(),
            OpStart {
                op: 1,
                func,
                seq: 41,
                ..<_>::default()
            }
            .into(),
            RecvStart {
                bytes: 4096,
                ..<_>::default()
            }
            .into(),
        ];
        let record = |event| Record {
            time_ns: 1,
            source: 1,
            event,
        };
        let mut recording = Recording::from_records(events.map(record));
        let moment = &mut recording.moment;
        [
            moment.heartbeat_ns,
            moment.heartbeat_wall_ns,
            moment.taken_wall_ns,
        ] = [40_000_000_000; 3];
        recording
            .save(&sandbox.run_dir().join(format!("{rank}.ftrec")))
            .unwrap();
    }
    sandbox
}

fn top(sandbox: &Sandbox, arguments: &[&str]) -> String {
    let mut command = sandbox.fabtrace(&["top", "--interval", "200ms"]);
    Child::run(command.args(arguments)).success().stdout
}

#[test]
fn rates_are_shown_per_rank_and_rail() {
    const SIZE: usize = 256 << 10;
    let program = Program::new(|rank| {
        let (mut next, mut previous) = rank.ring(&rank.net());
        for seed in 0..10_000 {
            match rank.index() {
                0 => send_filled(&mut next, SIZE, seed),
                _ => recv_checked(&mut previous, SIZE, seed),
            }
            rank.put("flowing", []);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    });
    let mut job = program.job(2).env("FABTRACE_FORCE_NUM_RAILS", "2").start();
    job.get("flowing");
    let number = |value: &Value| value.as_f64().unwrap();
    // A message that straddles an end of the interval makes its rails and its total differ.
    let view = wait_for("two rails that share the traffic", || {
        let view: Value = serde_json::from_str(&top(&job, &["--json"])).unwrap();
        let shared = |rank: usize, direction: &str| {
            let rank = &view["ranks"][rank];
            let half = number(&rank[direction]["bytes_per_second"]) / 2.0;
            let rate = |rail: usize| &rank["rails"][rail][format!("{direction}_bytes_per_second")];
            (0..2).all(|rail| (number(rate(rail)) / half - 1.0).abs() < 0.01)
        };
        (shared(0, "send") && shared(1, "recv")).then_some(view)
    });
    let (send, idle) = (&view["ranks"][0]["send"], &view["ranks"][0]["recv"]);
    let size = number(&send["bytes_per_second"]) / number(&send["messages_per_second"]);
    assert_eq!(size.round(), SIZE as f64);
    assert!(number(&send["latency_seconds"]) > 0.0);
    assert_eq!(
        (&idle["bytes_total"], &idle["latency_seconds"]),
        (&0.into(), &Value::Null)
    );
}

#[test]
fn names_are_inert_in_text_and_exact_in_json() {
    let sandbox = hostile_ranks(1);
    let text = top(&sandbox, &[]);
    assert!(!text.contains(['\x1b', '\x07']), "{text:?}");
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.contains(&format!("40 s recv 4 KiB rank 7 on {SPELLED} data")),
        "{text}"
    );
    assert!(
        words.contains(&format!("AllReduce #41 0 B open for 40 s {SPELLED}")),
        "{text}"
    );
    let view: Value = serde_json::from_str(&top(&sandbox, &["--json"])).unwrap();
    assert_eq!(view["ranks"][0]["collective"]["communicator"], HOSTILE);
}

#[test]
fn a_rail_that_is_lost_or_slow_now_is_marked() {
    let rail = |rail| {
        Rail {
            rail,
            name: "eth".into(),
            ..<_>::default()
        }
        .into()
    };
    let lost = |link, rail| {
        RailLost {
            link,
            rail,
            ..<_>::default()
        }
        .into()
    };
    let share = |rail, share_permille| {
        RailReweighted {
            link: 3,
            rail,
            rails: 3,
            share_permille,
            gain_percent: 300,
            ..<_>::default()
        }
        .into()
    };
    let events: [Event; _] = [
        Process::default().into(),
        rail(0),
        rail(1),
        rail(2),
        ConnOpen::default().into(),
        lost(1, 0),
        RailRestored {
            link: 1,
            ..<_>::default()
        }
        .into(),
        lost(1, 1),
        lost(2, 1),
        share(0, 475),
        share(1, 475),
        share(2, 50),
    ];
    let records = events.map(|event| Record {
        time_ns: 1,
        source: 1,
        event,
    });
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.run_dir()).unwrap();
    let path = sandbox.run_dir().join("0.ftrec");
    Recording::from_records(records).save(&path).unwrap();
    let text = top(&sandbox, &[]);
    let rows = text.lines().filter(|line| line.contains("eth"));
    let notes = Vec::from_iter(rows.map(|row| row.rsplit("B/s").next().unwrap().trim()));
    assert_eq!(notes, ["", "lost on 2 links", "slow on 1 link"], "{text}");
    let view: Value = serde_json::from_str(&top(&sandbox, &["--json"])).unwrap();
    let rails = &view["ranks"][0]["rails"];
    assert_eq!([&rails[1]["lost_links"], &rails[2]["slow_links"]], [2, 1]);
}

#[test]
fn an_empty_host_says_where_it_looked() {
    let sandbox = Sandbox::new();
    assert!(top(&sandbox, &["--once"]).contains(sandbox.run_dir().to_str().unwrap()));
    assert_eq!(top(&sandbox, &["--json"]), "{\"ranks\":[]}\n");
}

/// A private tmux server, which ends with the test.
struct Tmux<'a>(&'a Sandbox);

impl Tmux<'_> {
    fn run(&self, arguments: &[&str]) -> support::Finished {
        let mut command = self.0.command("tmux");
        Child::run(
            command
                .args(["-u", "-f", "/dev/null", "-S", "tmux"])
                .args(arguments),
        )
    }

    fn wait_for(&self, text: &str) {
        wait_until(text, || {
            self.run(&["capture-pane", "-p"]).stdout.contains(text)
        });
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
    }
}

#[test]
fn the_screen_scrolls_and_gives_the_terminal_back() {
    if support::program("tmux").is_none() {
        return;
    }
    let sandbox = hostile_ranks(16);
    let (tmux, command) = (Tmux(&sandbox), support::command());
    let script = r#"echo before; "$0" top; echo "status $?"; stty -a; read -r _"#;
    let shell = ["sh", "-c", script, command.to_str().unwrap()];
    tmux.run(&[&["new-session", "-d", "-x80", "-y24"][..], &shell].concat())
        .success();
    tmux.wait_for(&format!("fabtrace on {SPELLED}"));
    tmux.run(&["send-keys", "NPage", "NPage"]).success();
    tmux.wait_for("15  AllReduce #41");
    tmux.run(&["send-keys", "q"]).success();
    tmux.wait_for("before\nstatus 0");
    tmux.wait_for(" icanon");
}

#[test]
fn a_hang_that_only_the_profiler_sees_is_shown() {
    let sandbox = hostile_ranks(1);
    let path = sandbox.run_dir().join("0.ftrec");
    let mut recording = Recording::load(&path).unwrap();
    (recording.connections, recording.requests, recording.records) = Default::default();
    recording.moment.liveness = fabtrace_records::Liveness::Running;
    recording.save(&path).unwrap();
    let text = top(&sandbox, &["--once"]);
    assert!(
        text.contains("stalled") && text.contains("The job hangs"),
        "{text}"
    );
}
