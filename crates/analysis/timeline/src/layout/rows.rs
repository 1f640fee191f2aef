//! The rows of a process, and the lanes that keep overlapping slices apart.
//!
//! Slices on one track must nest, so a row is as many tracks of one name as it ever has slices
//! open at once. Perfetto shows them as one.

use fabtrace_sink::event::Direction;
use rustc_hash::FxHashMap;

use super::identity::Identity;
use crate::canvas::{Arg, Canvas, Mark, Shape, Track, TrackKind};

/// Past these, rows are forgotten and made anew when next needed. Their names join them up again.
const MAX_ROWS: usize = 4096;
const MAX_LANES: usize = 4096;
const OPEN: u64 = u64::MAX;
/// A slice is moved by up to this much, to let it follow the instants of its own time in one lane.
const NUDGE_NS: u64 = 32;

/// Tracks whose ids are known in advance, as offsets from the process's.
const ROOT: u64 = 1;
const DROPPED: u64 = 2;
const FIRST_FREE: u64 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Row {
    Alerts,
    Dropped,
    Unfinished,
    Operations {
        comm: u64,
        rank: i32,
    },
    Kernels,
    Messages {
        direction: Direction,
        peer: u64,
    },
    InFlight {
        source: u32,
    },
    Rail {
        dev: u32,
        rail: u8,
    },
    Flushes,
    PollGaps,
    /// The group of the rows below.
    Detail,
    Calls,
    ProxyOps(Direction),
    ProxySteps(Direction),
    NetPlugin(Direction),
    Memory,
}

impl Row {
    /// Its name, and its place from the top.
    fn heading(self, identity: &Identity) -> (String, i32) {
        let (name, order) = match self {
            Self::Alerts => ("stalls and errors".into(), 0),
            Self::Dropped => ("dropped events".into(), 1),
            Self::Unfinished => ("unfinished slices".into(), 2),
            Self::Operations { comm, rank } => (
                format!(
                    "operations of {}, rank {rank}",
                    identity.comm_name(comm, rank)
                ),
                3,
            ),
            Self::Kernels => ("kernel channels".into(), 4),
            Self::Messages {
                direction: Direction::Recv,
                peer,
            } => (format!("recv from {}", identity.peer_name(peer)), 6),
            Self::Messages { peer, .. } => (format!("send to {}", identity.peer_name(peer)), 5),
            Self::Rail { dev, rail } => (identity.rail_name(dev, rail), 7),
            Self::InFlight { source: 0 } => ("bytes in flight".into(), 8),
            Self::InFlight { source } => (format!("bytes in flight, source {source}"), 8),
            Self::Flushes => ("flushes".into(), 9),
            Self::PollGaps => ("not polled".into(), 10),
            Self::Detail => ("inside NCCL".into(), 11),
            Self::Calls => ("calls".into(), 12),
            Self::ProxyOps(direction) => (format!("proxy {direction} operations"), 13),
            Self::ProxySteps(direction) => (format!("proxy {direction} steps"), 14),
            Self::NetPlugin(direction) => (format!("transport {direction}"), 15),
            Self::Memory => ("registrations".into(), 16),
        };
        let within = match self {
            Self::Rail { dev, rail } => (dev % 64 * 4 + u32::from(rail % 4)) as i32,
            _ => 0,
        };
        (name, order * 256 + within)
    }

    fn kind(self) -> TrackKind<'static> {
        match self {
            Self::Dropped | Self::Unfinished => TrackKind::Count,
            Self::InFlight { .. } => TrackKind::Bytes,
            Self::Detail => TrackKind::Group,
            _ => TrackKind::Slices,
        }
    }

    fn is_detail(self) -> bool {
        matches!(
            self,
            Self::Calls
                | Self::ProxyOps(_)
                | Self::ProxySteps(_)
                | Self::NetPlugin(_)
                | Self::Memory
        )
    }
}

/// A lane that holds an open slice.
#[derive(Debug)]
pub(super) struct Lane {
    row: Row,
    index: usize,
    track: u64,
    /// The time of its latest mark. No later mark may come before it.
    time_ns: u64,
}

#[derive(Debug)]
struct Lanes {
    name: String,
    order: i32,
    parent: u64,
    tracks: Vec<u64>,
    /// When each track's last slice ended, or `OPEN`.
    free_from: Vec<u64>,
}

impl Lanes {
    fn track(&self, row: Row, id: u64) -> Track<'_> {
        Track {
            id,
            parent: self.parent,
            name: &self.name,
            order: self.order,
            kind: row.kind(),
        }
    }
}

/// Draws on rows.
#[derive(Debug)]
pub(super) struct Pen<C> {
    pub(super) canvas: C,
    pub(super) identity: Identity,
    process: u64,
    next_track: u64,
    rows: FxHashMap<Row, Lanes>,
}

impl<C: Canvas> Pen<C> {
    /// Numbers its tracks from `process`, which is the id of the process's own.
    pub(super) fn new(canvas: C, process: u64) -> Self {
        Self {
            canvas,
            identity: Identity::default(),
            process,
            next_track: process + FIRST_FREE,
            rows: FxHashMap::default(),
        }
    }

    /// Describes the process, and each track that may still be drawn on.
    pub(super) fn describe(&mut self, name: &str, order: i32, kind: TrackKind<'_>) {
        let process = Track {
            id: self.process,
            parent: 0,
            name,
            order,
            kind,
        };
        self.canvas.track(&process);
        // Perfetto keeps the order of a group's rows, but not of a process's.
        self.canvas.track(&Track {
            id: self.process + ROOT,
            parent: self.process,
            name: "fabtrace",
            order: 0,
            kind: TrackKind::Group,
        });
        for (&row, lanes) in &self.rows {
            for &id in &lanes.tracks {
                self.canvas.track(&lanes.track(row, id));
            }
        }
    }

    /// Opens a slice in the first lane that is free.
    pub(super) fn begin(
        &mut self,
        row: Row,
        time_ns: u64,
        name: &'static str,
        args: &[Arg<'_>],
    ) -> Lane {
        let lane = self.lane(row, time_ns);
        self.canvas.mark(&lane.mark(Shape::Begin(name), args));
        lane
    }

    /// Draws inside the slice of a lane.
    pub(super) fn within(&mut self, lane: &mut Lane, time_ns: u64, shape: Shape, args: &[Arg<'_>]) {
        lane.advance(time_ns);
        let mark = lane.mark(shape, args);
        self.draw(lane, &mark);
    }

    /// Draws a mark of a lane. Viewers stack up instants of one time, so each gets a nanosecond.
    pub(super) fn draw(&mut self, lane: &mut Lane, mark: &Mark<'_>) {
        self.canvas.mark(mark);
        if matches!(mark.shape, Shape::Instant(_)) {
            lane.time_ns = lane.time_ns.saturating_add(1);
        }
    }

    /// Closes the slice of a lane, and frees the lane.
    pub(super) fn end(&mut self, mut lane: Lane, time_ns: u64, args: &[Arg<'_>]) {
        self.within(&mut lane, time_ns, Shape::End, args);
        self.release(&lane);
    }

    pub(super) fn instant(&mut self, row: Row, time_ns: u64, name: &'static str, args: &[Arg<'_>]) {
        let mut lane = self.lane(row, time_ns);
        self.within(&mut lane, time_ns, Shape::Instant(name), args);
        self.release(&lane);
    }

    pub(super) fn level(&mut self, row: Row, time_ns: u64, value: u64) {
        let track = self.sole_track(row);
        self.canvas
            .mark(&Mark::new(track, time_ns, Shape::Level(value), &[]));
    }

    /// Takes the first lane that is free at `time_ns`.
    pub(super) fn lane(&mut self, row: Row, time_ns: u64) -> Lane {
        let free = self.rows.get_mut(&row).and_then(|lanes| {
            let latest = time_ns.saturating_add(NUDGE_NS).min(OPEN - 1);
            let index = lanes.free_from.iter().position(|&from| from <= latest)?;
            let from = std::mem::replace(&mut lanes.free_from[index], OPEN);
            Some(((index, lanes.tracks[index]), from.max(time_ns)))
        });
        let ((index, track), time_ns) = free.unwrap_or_else(|| (self.add_track(row), time_ns));
        Lane {
            row,
            index,
            track,
            time_ns,
        }
    }

    fn release(&mut self, lane: &Lane) {
        if let Some(lanes) = self.rows.get_mut(&lane.row)
            && lanes.tracks.get(lane.index) == Some(&lane.track)
        {
            lanes.free_from[lane.index] = lane.time_ns;
        }
    }

    /// The one track of a counter or group.
    fn sole_track(&mut self, row: Row) -> u64 {
        let known = self.rows.get(&row).map(|lanes| lanes.tracks[0]);
        known.unwrap_or_else(|| self.add_track(row).1)
    }

    #[cold]
    fn add_track(&mut self, row: Row) -> (usize, u64) {
        if self.rows.len() >= MAX_ROWS {
            self.rows.retain(|row, _| *row == Row::Detail);
        }
        if self
            .rows
            .get(&row)
            .is_some_and(|lanes| lanes.tracks.len() >= MAX_LANES)
        {
            self.rows.remove(&row);
        }
        let parent = if row.is_detail() {
            self.sole_track(Row::Detail)
        } else {
            self.process + ROOT
        };
        let lanes = self.rows.entry(row).or_insert_with(|| {
            let (name, order) = row.heading(&self.identity);
            Lanes {
                name,
                order,
                parent,
                tracks: Vec::new(),
                free_from: Vec::new(),
            }
        });
        let id = if row == Row::Dropped {
            self.process + DROPPED
        } else {
            self.next_track
        };
        self.next_track += 1;
        lanes.tracks.push(id);
        lanes.free_from.push(OPEN);
        self.canvas.track(&lanes.track(row, id));
        (lanes.tracks.len() - 1, id)
    }
}

impl Lane {
    pub(super) fn advance(&mut self, time_ns: u64) {
        self.time_ns = self.time_ns.max(time_ns);
    }

    /// A mark at the lane's latest time.
    pub(super) fn mark<'a>(&self, shape: Shape, args: &'a [Arg<'a>]) -> Mark<'a> {
        Mark::new(self.track, self.time_ns, shape, args)
    }
}

/// An open slice that holds one inner slice at a time, named for what it is doing.
#[derive(Debug)]
pub(super) struct Phased {
    pub(super) lane: Lane,
    phase: Option<&'static str>,
}

impl Phased {
    pub(super) fn new(lane: Lane) -> Self {
        Self { lane, phase: None }
    }

    pub(super) fn enter(
        &mut self,
        pen: &mut Pen<impl Canvas>,
        time_ns: u64,
        phase: Option<&'static str>,
        args: &[Arg<'_>],
    ) {
        if phase == self.phase {
            return;
        }
        if self.phase.is_some() {
            pen.within(&mut self.lane, time_ns, Shape::End, &[]);
        }
        if let Some(name) = phase {
            pen.within(&mut self.lane, time_ns, Shape::Begin(name), args);
        }
        self.phase = phase;
    }

    pub(super) fn end(mut self, pen: &mut Pen<impl Canvas>, time_ns: u64, args: &[Arg<'_>]) {
        self.enter(pen, time_ns, None, &[]);
        pen.end(self.lane, time_ns, args);
    }
}
