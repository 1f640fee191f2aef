//! A view as lines of text, the same for the screen and for a pipe.

use fabtrace_words::{bytes, count, duration, printable};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use super::Sampler;
use super::view::{Collective, Flow, Rail, Rank, Request, View};

const BAR_WIDTH: f64 = 20.0;
const ALERT: Style = Style::new().red().bold();

pub(super) fn lines(view: &View, sampler: &Sampler) -> Vec<Line<'static>> {
    let mut lines = match view.ranks.first() {
        Some(first) => vec![title(view, first).bold().into()],
        None => sampler.none_found().map(|it| printable(&it).into()).into(),
    };
    lines.extend(
        view.notes
            .iter()
            .map(|note| Line::styled(note.clone(), ALERT)),
    );
    if view.ranks.iter().any(|rank| rank.state == "stalled") {
        let hint = "The job hangs. `fabtrace diagnose` says whom the stalled ranks wait for.";
        lines.push(Line::styled(hint, ALERT));
    }
    let rails = view.rails();
    let busiest = rails.iter().map(load).fold(0.0, f64::max);
    let tables = [
        of_ranks(
            view,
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
            |rank| Some(traffic_row(rank)),
        ),
        table(
            &[">RAIL", "NIC", ">SEND", ">RECV", ""],
            (rails.iter().map(|rail| rail_row(rail, busiest)))
                .map(|(cells, alert)| (cells.into(), alert)),
        ),
        of_ranks(
            view,
            [
                ">RANK",
                ">OPEN",
                ">AGE",
                "OLDEST REQUEST",
                "PEER",
                "WAITS FOR",
            ],
            |rank| Some(request_row(rank, rank.oldest_request.as_ref()?)),
        ),
        of_ranks(
            view,
            [">RANK", "COLLECTIVE", ">SIZE", "STATE", "COMMUNICATOR"],
            |rank| Some(collective_row(rank, rank.collective.as_ref()?)),
        ),
        of_ranks(view, [">RANK", "FIRST ERROR"], |rank| {
            Some(([name(rank), rank.first_error.clone()?], true))
        }),
    ];
    for table in tables.into_iter().filter(|table| table.len() > 1) {
        lines.push(Line::default());
        lines.extend(table);
    }
    lines
}

/// It says what all ranks have in common.
fn title(view: &View, first: &Rank) -> String {
    let place = match view.distinct(|rank| &rank.host) {
        1 => first.host.clone(),
        hosts => count(hosts, "host"),
    };
    printable(&match (&first.job_id, view.distinct(|rank| &rank.job_id)) {
        (Some(job), 1) => format!("fabtrace on {place}, job {job}"),
        _ => format!("fabtrace on {place}"),
    })
}

/// A table with a row for some ranks. Where they differ in job or host, that comes first.
fn of_ranks<const N: usize>(
    view: &View,
    headings: [&str; N],
    row: impl Fn(&Rank) -> Option<Row<N>>,
) -> Vec<Line<'static>> {
    let job = |rank: &Rank| rank.job_id.clone().unwrap_or("-".into());
    let host = |rank: &Rank| rank.host.clone();
    let mut leading = vec![("JOB", job as fn(&Rank) -> String), ("HOST", host)];
    leading.retain(|&(_, cell)| view.distinct(cell) > 1);
    let rows = view.ranks.iter().filter_map(|rank| {
        let (cells, alert) = row(rank)?;
        Some((
            leading
                .iter()
                .map(|(_, cell)| cell(rank))
                .chain(cells)
                .collect(),
            alert,
        ))
    });
    table(
        &Vec::from_iter(leading.iter().map(|&(it, _)| it).chain(headings)),
        rows,
    )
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
    let troubles = [("lost", rail.lost_links), ("slow", rail.slow_links)];
    let troubles = troubles.into_iter().filter(|&(_, links)| links > 0);
    let troubles = troubles.map(|(what, links)| format!("{what} on {}", count(links, "link")));
    let trouble = Vec::from_iter(troubles).join(", ");
    let bar = "■".repeat((load(rail) / busiest * BAR_WIDTH).round() as usize);
    let cells = [
        format!("{}.{}", rail.dev, rail.rail),
        rail.name.clone(),
        rate(rail.send_bytes_per_second),
        rate(rail.recv_bytes_per_second),
        format!("{bar} {trouble}").trim().to_owned(),
    ];
    (cells, !trouble.is_empty())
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
fn table(headings: &[&str], rows: impl Iterator<Item = (Vec<String>, bool)>) -> Vec<Line<'static>> {
    let head = headings
        .iter()
        .map(|it| it.trim_start_matches('>').to_owned());
    let mut styled = vec![(Vec::from_iter(head), Style::new().reversed())];
    styled.extend(rows.map(|(cells, alert)| {
        let style = if alert { ALERT } else { Style::new() };
        (cells.iter().map(|cell| printable(cell)).collect(), style)
    }));
    let width = |cell: &str| Span::raw(cell).width();
    let widest = |column: usize| styled.iter().map(|(cells, _)| width(&cells[column])).max();
    let widths = Vec::from_iter((0..headings.len()).filter_map(widest));
    let line = |(cells, style): &(Vec<String>, Style)| {
        let padded = cells.iter().enumerate().map(|(column, cell)| {
            let pad = widths[column] - width(cell);
            match headings[column].starts_with('>') {
                true => format!("{:pad$}{cell}", ""),
                false => format!("{cell}{:pad$}", ""),
            }
        });
        Line::styled(
            Vec::from_iter(padded).join("  ").trim_end().to_owned(),
            *style,
        )
    };
    styled.iter().map(line).collect()
}
