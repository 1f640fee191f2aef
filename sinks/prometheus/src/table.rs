//! Every metric, declared once. The layout of the counts, a scrape and the reference page all
//! follow from this table.

use crate::label::Label::{self, Open, Rail};
use crate::label::{
    CACHED, DIRECTION, FAULT, FUNCTION, MEMORY, OUTCOME, PATH, SIZE, UNTIMED, WAITING_FOR,
};

const US: u64 = 1_000;
const MS: u64 = 1_000_000;
const S: u64 = 1_000_000_000;

#[rustfmt::skip]
const REQUEST_TIMES: &[u64] = &[
    US, 2_500, 5 * US, 10 * US, 25 * US, 50 * US, 100 * US, 250 * US, 500 * US,
    MS, 2_500 * US, 5 * MS, 10 * MS, 25 * MS, 50 * MS, 100 * MS, 250 * MS, 500 * MS,
    S, 2_500 * MS, 5 * S, 10 * S, 25 * S, 50 * S, 100 * S,
];
#[rustfmt::skip]
const COLLECTIVE_TIMES: &[u64] = &[
    30 * US, 100 * US, 300 * US, MS, 3 * MS, 10 * MS, 30 * MS, 100 * MS, 300 * MS, S, 3 * S, 10 * S,
];
#[rustfmt::skip]
const SIZES: &[u64] = &[
    0, 64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10,
    1 << 20, 4 << 20, 16 << 20, 64 << 20, 256 << 20, 1 << 30,
];

/// What a metric's cells hold, and so how those of several sources combine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A total.
    Counter,
    /// A level, which ends with its source.
    Gauge,
    /// When something began, or 0. The greatest age is shown.
    Age,
    /// A ratio in thousandths, or 0 for none. The least is shown, or else 1.
    Least,
    /// A count for each of these upper bounds, one for the rest, and the sum.
    Histogram(&'static [u64]),
}

/// One row of the table.
#[derive(Debug)]
pub(crate) struct Family {
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    pub(crate) kind: Kind,
    pub(crate) labels: &'static [Label],
}

macro_rules! metrics {
    ($($(#[doc = $help:literal])+ $id:ident $name:literal $labels:tt $kind:ident $(($bounds:expr))?;)+) => {
        /// A row of the table.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Metric {
            $($(#[doc = $help])+ $id,)+
        }

        impl Metric {
            pub(crate) const ALL: &[Self] = &[$(Self::$id),+];

            #[inline(always)]
            pub(crate) const fn family(self) -> &'static Family {
                match self {$(
                    Self::$id => &Family {
                        name: concat!("fabtrace_", $name),
                        help: const { concat!($($help),+).trim_ascii_start() },
                        kind: Kind::$kind $(($bounds))?,
                        labels: &$labels,
                    },
                )+}
            }
        }
    };
}

metrics! {
    /// Messages that were sent or received in full.
    Messages "messages_total" [DIRECTION] Counter;
    /// Payload of those messages.
    Bytes "bytes_total" [DIRECTION] Counter;
    /// Messages by protocol path.
    PathMessages "path_messages_total" [DIRECTION, PATH] Counter;
    /// Payload by protocol path.
    PathBytes "path_bytes_total" [DIRECTION, PATH] Counter;
    /// The size of each message.
    MessageSize "message_size_bytes" [DIRECTION] Histogram(SIZES);
    /// Time from posting a request to its completion. A receive's includes the wait for its sender.
    RequestDuration "request_duration_seconds" [DIRECTION] Histogram(REQUEST_TIMES);
    /// Each wait of a send for the peer to post its receive.
    PeerWait "peer_wait_seconds" [] Histogram(REQUEST_TIMES);
    /// Each wait of a send for credits, or for room in the fabric's queue.
    BackPressure "back_pressure_seconds" [] Histogram(REQUEST_TIMES);
    /// The duration of each send, less its waits.
    Wire "wire_seconds" [] Histogram(REQUEST_TIMES);
    /// Time for which the host had requests open and did not poll, in gaps over a millisecond.
    PollGap "poll_gap_seconds_total" [] Counter;
    /// Flushes that made received data visible to the GPU.
    Flushes "flushes_total" [] Counter;

    /// Payload that each rail carried.
    RailBytes "rail_bytes_total" [Rail, DIRECTION, PATH] Counter;
    /// Eager messages and written segments that each rail carried.
    RailTransfers "rail_transfers_total" [Rail, DIRECTION] Counter;
    /// Time for which a rail had a write under way, summed over threads.
    RailBusy "rail_busy_seconds_total" [Rail] Counter;
    /// Links that do without each rail now, because it failed.
    RailLostLinks "rail_lost_links" [Rail] Gauge;
    /// Times that a link stopped using each rail. Both ends count them.
    RailLosses "rail_losses_total" [Rail] Counter;
    /// Times that a link took each rail back into use.
    RailRestorations "rail_restorations_total" [Rail] Counter;
    /// Bytes that did not arrive on each rail, and were sent again.
    RailResentBytes "rail_resent_bytes_total" [Rail] Counter;
    /// Each rail's share of a message, where 1 is an equal share. Of links with unequal shares, the least.
    RailShare "rail_share_ratio" [Rail] Least;

    /// Requests that are posted and not complete. Each buffer of a grouped receive is one.
    OpenRequests "open_requests" [DIRECTION] Gauge;
    /// The age of the oldest open request; 0 if there is none.
    OldestRequest "oldest_request_age_seconds" [DIRECTION] Age;
    /// Open connections.
    Connections "connections" [DIRECTION] Gauge;
    /// Connections that were opened.
    ConnectionsOpened "connections_opened_total" [DIRECTION] Counter;
    /// Memory registrations, by whether an open one already covered the buffer.
    Registrations "registrations_total" [MEMORY, CACHED] Counter;
    /// The size of the registrations that the cache did not cover.
    RegisteredBytes "registered_bytes_total" [MEMORY] Counter;
    /// Registrations that were ended.
    Deregistrations "deregistrations_total" [MEMORY] Counter;

    /// Requests that stayed open for longer than `FABTRACE_STALL_AFTER`.
    Stalls "stalls_total" [WAITING_FOR] Counter;
    /// Connections that failed.
    Errors "errors_total" [FAULT] Counter;
    /// Requests that ended without their message.
    FailedRequests "failed_requests_total" [DIRECTION, OUTCOME] Counter;
    /// Events that a sink missed because it could not keep up.
    DroppedEvents "dropped_events_total" [Open("sink")] Counter;
    /// Scrapes that were given up because the scraper did not finish in time.
    DroppedScrapes "dropped_scrapes_total" [] Counter;

    /// Collective and P2p operations that were enqueued.
    CollectivesStarted "collectives_started_total" [FUNCTION] Counter;
    /// Operations with no known duration, which the metrics below leave out.
    CollectivesUntimed "collectives_untimed_total" [UNTIMED] Counter;
    /// Time for which operations had begun but waited for this rank's own GPU.
    CollectiveGpuWait "collective_gpu_wait_seconds_total" [] Counter;
    /// Time from the start of an operation's first child to the end of its last, less that wait.
    CollectiveDuration "collective_duration_seconds" [FUNCTION, SIZE] Histogram(COLLECTIVE_TIMES);
    /// The size of operations, as nccl-tests counts it.
    CollectiveBytes "collective_bytes_total" [FUNCTION, SIZE] Counter;
    /// That size times the function's bus factor: what a link must carry.
    CollectiveBusBytes "collective_bus_bytes_total" [FUNCTION, SIZE] Counter;
    /// Size over duration, for the operations of the latest second that had any.
    AlgorithmBandwidth "collective_algorithm_bandwidth_bytes_per_second" [FUNCTION, SIZE] Gauge;
    /// The same with the bus factor, so that it can be compared with a link's speed.
    BusBandwidth "collective_bus_bandwidth_bytes_per_second" [FUNCTION, SIZE] Gauge;

    /// When the textfile was written, since 1970. A scrape lacks it.
    UpdateTime "update_timestamp_seconds" [] Gauge;
    /// Always 1. The label gives the release.
    BuildInfo "build_info" [Open("version")] Gauge;
    /// Always 1. The labels give a rail's NIC, libfabric provider and link speed.
    ProviderInfo "provider_info" [Rail, Open("nic"), Open("provider"), Open("speed_mbps")] Gauge;
}

/// Where each metric's cells begin, and lastly how many there are in all.
const STARTS: [usize; Metric::ALL.len() + 1] = {
    let mut starts = [0; Metric::ALL.len() + 1];
    let mut at = 0;
    while at < Metric::ALL.len() {
        let family = Metric::ALL[at].family();
        starts[at + 1] = starts[at] + family.rows() * family.width();
        at += 1;
    }
    starts
};
pub(crate) const CELLS: usize = STARTS[Metric::ALL.len()];

impl Metric {
    /// All of its cells.
    pub(crate) fn cells(self) -> std::ops::Range<usize> {
        STARTS[self as usize]..STARTS[self as usize + 1]
    }

    /// Whether it has a series for each rail that has carried traffic. An alert then sees a rail's
    /// first loss as an increase.
    pub(crate) fn covers_used_rails(self) -> bool {
        use Metric::*;
        matches!(
            self,
            RailLostLinks | RailLosses | RailRestorations | RailResentBytes | RailShare
        )
    }

    /// The first cell of the series whose labels have these numbers.
    #[inline(always)]
    pub(crate) fn cell<const N: usize>(self, values: [usize; N]) -> usize {
        let family = self.family();
        debug_assert_eq!(family.labels.len(), N);
        let each = family.labels.iter().zip(values);
        let row = each.fold(0, |row, (label, value)| row * label.len() + value);
        STARTS[self as usize] + row * family.width()
    }
}

impl Family {
    /// How many combinations its labels have.
    const fn rows(&self) -> usize {
        let (mut rows, mut labels) = (1, self.labels);
        while let [label, rest @ ..] = labels {
            (rows, labels) = (rows * label.len(), rest);
        }
        rows
    }

    /// How many cells one combination takes.
    #[inline(always)]
    pub(crate) const fn width(&self) -> usize {
        match self.kind {
            Kind::Histogram(bounds) => bounds.len() + 2,
            Kind::Counter | Kind::Gauge | Kind::Age | Kind::Least => 1,
        }
    }

    /// Its type, as Prometheus calls it.
    pub(crate) fn type_name(&self) -> &'static str {
        match self.kind {
            Kind::Counter => "counter",
            Kind::Gauge | Kind::Age | Kind::Least => "gauge",
            Kind::Histogram(_) => "histogram",
        }
    }

    /// Whether a series appears only once it is used. All others start at 0, so that an alert sees
    /// their first increase.
    pub(crate) fn is_sparse(&self) -> bool {
        matches!(self.labels, [Rail | Label::Listed("function", _), ..])
    }

    /// Whether it is a time, which is counted in nanoseconds and shown in seconds.
    pub(crate) fn is_time(&self) -> bool {
        self.name.contains("_seconds")
    }

    /// A cell or a bound in the metric's unit.
    pub(crate) fn scale(&self, value: u64) -> f64 {
        match (self.kind, value) {
            (Kind::Least, 0) => 1.0,
            (Kind::Least, _) => value as f64 / 1e3,
            _ => value as f64 / if self.is_time() { S as f64 } else { 1.0 },
        }
    }

    /// The same as text, in which a whole number keeps all of its 64 bits.
    pub(crate) fn spell(&self, value: u64) -> String {
        match self.is_time() {
            true => self.scale(value).to_string(),
            false => value.to_string(),
        }
    }
}
