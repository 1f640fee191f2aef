//! A view as lines of text, the same for the screen and for a pipe.

use std::path::Path;

use fabtrace_words::{bytes, duration, printable};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use super::view::{Collective, Flow, Rail, Rank, Request, View};

const BAR_WIDTH: f64 = 20.0;
const ALERT: Style = Style::new().red().bold();

pub(super) fn lines(view: &View, run_dir: &Path) -> Vec<Line<'static>> {
    let Some(first) = view.ranks.first() else {
        let run_dir = printable(&run_dir.to_string_lossy());
        return vec![
            format!("No rank is recording in {run_dir}.").into(),
            "Run this on the job's host, as its user and with its FABTRACE_RUN_DIR.".into(),
        ];
    };
    let ranks = &view.ranks;
    let rails = view.rails();
    let busiest = rails.iter().map(load).fold(0.0, f64::max);
    let tables = [
        table(
            [
                ">RANK",
                ">PID",
                "STATE",
                ">SEND",
                ">RECV",
                ">MSG/S",
                ">SEND LAT",
                ">RECV LAT",
            ],
            ranks.iter().map(traffic_row),
        ),
        table(
            [">RAIL", "NIC", ">SEND", ">RECV", ""],
            rails.iter().map(|rail| rail_row(rail, busiest)),
        ),
        table(
            [
                ">RANK",
                ">OPEN",
                ">AGE",
                "OLDEST REQUEST",
                "PEER",
                "WAITS FOR",
            ],
            (ranks.iter())
                .filter_map(|rank| Some(request_row(rank, rank.oldest_request.as_ref()?))),
        ),
        table(
            [">RANK", "COLLECTIVE", ">SIZE", "STATE", "COMMUNICATOR"],
            (ranks.iter()).filter_map(|rank| Some(collective_row(rank, rank.collective.as_ref()?))),
        ),
        table(
            [">RANK", "FIRST ERROR"],
            (ranks.iter()).filter_map(|rank| Some(([name(rank), rank.first_error.clone()?], true))),
        ),
    ];
    let mut lines = vec![
        format!("fabtrace on {}", printable(&first.host))
            .bold()
            .into(),
    ];
    if ranks.iter().any(|rank| rank.state == "stalled") {
        let hint = "The job hangs. `fabtrace diagnose` says whom the stalled ranks wait for.";
        lines.push(Line::styled(hint, ALERT));
    }
    for table in tables.into_iter().filter(|table| table.len() > 1) {
        lines.push(Line::default());
        lines.extend(table);
    }
    lines
}

/// Its cells, and whether it shows trouble.
type Row<const N: usize> = ([String; N], bool);

fn traffic_row(rank: &Rank) -> Row<8> {
    let latency = |flow: &Flow| flow.latency_seconds.map_or("-".into(), duration);
    let messages = rank.send.messages_per_second + rank.recv.messages_per_second;
    let cells = [
        rank.rank.map_or("-".into(), |rank| rank.to_string()),
        rank.pid.to_string(),
        rank.state.into(),
        rate(rank.send.bytes_per_second),
        rate(rank.recv.bytes_per_second),
        format!("{messages:.0}"),
        latency(&rank.send),
        latency(&rank.recv),
    ];
    (cells, rank.state != "running")
}

fn rail_row(rail: &Rail, busiest: f64) -> Row<5> {
    let cells = [
        format!("{}.{}", rail.dev, rail.rail),
        rail.name.clone(),
        rate(rail.send_bytes_per_second),
        rate(rail.recv_bytes_per_second),
        "■".repeat((load(rail) / busiest * BAR_WIDTH).round() as usize),
    ];
    (cells, false)
}

fn request_row(rank: &Rank, request: &Request) -> Row<6> {
    let peer = request.peer.as_ref().map(|peer| match peer.rank {
        Some(rank) => format!("rank {rank} on {}", peer.host),
        None => format!("pid {} on {}", peer.pid, peer.host),
    });
    let cells = [
        name(rank),
        rank.open_requests.to_string(),
        duration(request.age_seconds),
        format!("{} {}", request.direction, bytes(request.bytes)),
        peer.unwrap_or_default(),
        request.waiting_for.into(),
    ];
    (cells, request.stalled)
}

fn collective_row(rank: &Rank, op: &Collective) -> Row<5> {
    let age = duration(op.age_seconds);
    let cells = [
        name(rank),
        format!("{} #{}", op.function, op.seq),
        bytes(op.bytes),
        match op.open {
            true => format!("open for {age}"),
            false => format!("ended; began {age} ago"),
        },
        op.communicator_name.clone(),
    ];
    (cells, op.open && rank.state == "stalled")
}

fn name(rank: &Rank) -> String {
    (rank.rank).map_or_else(|| format!("pid {}", rank.pid), |rank| rank.to_string())
}

fn load(rail: &Rail) -> f64 {
    rail.send_bytes_per_second + rail.recv_bytes_per_second
}

fn rate(bytes_per_second: f64) -> String {
    format!("{}/s", bytes(bytes_per_second as u64))
}

/// Lines the rows up under their headings. A heading that begins with `>` is set to the right.
fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = Row<N>>,
) -> Vec<Line<'static>> {
    let head = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let mut styled = vec![(head, Style::new().reversed())];
    styled.extend(rows.map(|(cells, alert)| {
        let style = if alert { ALERT } else { Style::new() };
        (cells.map(|cell| printable(&cell)), style)
    }));
    let width = |cell: &str| Span::raw(cell).width();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = styled.iter().map(|(cells, _)| width(&cells[column]));
        widths.max().unwrap_or(0)
    });
    let line = |(cells, style): &([String; N], Style)| {
        let padded: [String; N] = std::array::from_fn(|column| {
            let (cell, pad) = (&cells[column], widths[column] - width(&cells[column]));
            match headings[column].starts_with('>') {
                true => format!("{:pad$}{cell}", ""),
                false => format!("{cell}{:pad$}", ""),
            }
        });
        Line::styled(padded.join("  ").trim_end().to_owned(), *style)
    };
    styled.iter().map(line).collect()
}
