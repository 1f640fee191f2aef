//! How much each rank has rested, over the whole run and over ever more recent parts of it.

use std::cell::OnceCell;

use fabtrace_records::{Pace, REST_CLASSES, SEEN_CLASS};

use super::{MIN_COST, MIN_TIMES, UNSEEN};
use crate::checks::habit::History;
use crate::job::{Job, Who};
use crate::summary::{Process, seconds};
use crate::{Seconds, stats};

/// The shortest part of a run that is judged by itself.
const MIN_PART: Seconds = 10.0;
/// Rests that come less often than once in this many steps are chores,
const RARE: f64 = 14.0;
/// and so are those that come this far apart,
const FAR_APART: Seconds = 120.0;
/// if they are this long on any rank,
const CHORE: Seconds = 1.0;
/// or this long on rank 0, which by custom logs and evaluates for all.
const FIRST_RANKS_CHORE: Seconds = 0.25;
/// Rests of this length are no accident,
const LONG: Seconds = 0.25;
/// once there have been this many.
const MIN_LONG_TIMES: u64 = 3;
/// How many of its latest operations show whether NCCL reports the ends of all.
const RECENT: usize = 64;
/// The most of its time in which a rank's rests may have gone unseen.
const MAX_BLIND: f64 = 0.5;

/// A process that has sums of rests.
#[derive(Debug)]
struct Paced<'a> {
    who: Who,
    process: &'a Process,
    /// How many operations a step has. Few surveys need it.
    period: OnceCell<usize>,
}

/// The ranks over one span of time.
#[derive(Debug)]
pub(crate) struct Survey {
    /// Its length, less the pauses.
    pub(crate) span: Seconds,
    /// The one that rests the most comes first.
    pub(crate) standings: Vec<Standing>,
}

/// One rank's rests, as shares of the span.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Standing {
    pub(crate) who: Who,
    pub(crate) rest: f64,
    /// How much more that is than the median rank's,
    pub(crate) late: f64,
    /// and of that, how much goes before it enqueues and how much after.
    pub(crate) cpu: f64,
    pub(crate) gpu: f64,
    /// Its chores and one-off rests, which are not in the shares.
    pub(super) pauses: Seconds,
    /// The length of the rests that take most of its time.
    pub(super) typical: Seconds,
    /// The share in which its rests went unseen.
    blind: f64,
    /// The most that it, or any rank after it, may have rested.
    ceiling: f64,
    /// The same two of the rests that are too long to hide in a receive.
    long: f64,
    long_ceiling: f64,
    /// Its share with the pauses.
    gross: f64,
    pub(super) operations: u64,
}

impl Standing {
    pub(super) fn is_late_on_cpu(&self) -> bool {
        self.cpu * 2.0 > self.late
    }

    pub(super) fn is_late_on_gpu(&self) -> bool {
        self.gpu * 2.0 > self.late
    }
}

impl Survey {
    /// Whether its first `few` ranks rest more than any other may have done unseen: in all, or by
    /// far in rests that would have been seen.
    pub(super) fn stands_out(&self, few: usize) -> bool {
        let (last, next) = (&self.standings[few - 1], &self.standings[few]);
        last.rest - next.ceiling >= MIN_COST / 2.0 || last.long - next.long_ceiling >= MIN_COST
    }

    /// Whether a straggler could hide in the time that NCCL does not show.
    pub(super) fn is_blurred(&self) -> bool {
        self.standings
            .iter()
            .any(|standing| standing.blind > MIN_COST)
    }

    /// The share of the time that the job would gain if those ranks were like the next.
    pub(super) fn cost(&self, few: usize) -> f64 {
        let (last, others) = (&self.standings[few - 1], &self.standings[few..]);
        // A pause that all ranks have may count as one-off for some and not for others.
        let usual = stats::median(others.iter().map(|other| other.gross)).unwrap_or_default();
        (last.rest - others[0].rest).min(last.gross - usual)
    }
}

/// The longest first. The error says why there is none.
pub(super) fn all(job: &Job) -> Result<Vec<Survey>, &'static str> {
    let paced = job.recorded().filter(|(_, p)| !p.paces.is_empty());
    let paced = Vec::from_iter(paced.map(|(who, process)| Paced {
        who,
        process,
        period: OnceCell::new(),
    }));
    let is_blind = |Paced { process, .. }: &Paced<'_>| {
        let (end, pace) = process.paces[process.paces.len() - 1];
        seconds(pace.blind_ns) > MAX_BLIND * (end - process.first_work)
    };
    if paced.len() < 2 || paced.iter().any(is_blind) {
        return Err(UNSEEN);
    }
    let first_work = stats::median(paced.iter().map(|paced| paced.process.first_work));
    let recent = job.recent.unwrap_or(Seconds::MAX);
    let first_work = first_work.filter(|first| job.end() - first <= recent);
    let whole = survey(&paced, |_| Some((first_work?, Pace::default())));
    let model = paced[0].process;
    let parts = model.paces.iter().filter_map(|&(from, _)| {
        let length = model.paces.last()?.0 - from;
        let nearest = |process: &Process| {
            let nearest = stats::least(&process.paces, |(time, _)| (time - from).abs())?;
            ((nearest.0 - from).abs() < length / 4.0).then_some(*nearest)
        };
        (MIN_PART..=recent)
            .contains(&length)
            .then(|| survey(&paced, nearest))?
    });
    let surveys: Vec<Survey> = whole.into_iter().chain(parts).collect();
    match surveys.is_empty() {
        true => Err("too few operations are on record"),
        false => Ok(surveys),
    }
}

/// `start` gives the time from which a process is judged, and its sums then.
fn survey(
    paced: &[Paced<'_>],
    start: impl Fn(&Process) -> Option<(Seconds, Pace)>,
) -> Option<Survey> {
    let parts = paced
        .iter()
        .map(|paced| Part::new(paced, start(paced.process)?));
    let parts: Vec<Part> = parts.collect::<Option<_>>()?;
    // While one rank pauses, all stand still.
    let pauses = stats::max(parts.iter().map(|part| part.pauses))?;
    let span = stats::median(parts.iter().map(|part| part.span))? - pauses;
    let operations = stats::median(parts.iter().map(|part| part.operations as f64))?;
    if span <= 0.0 || operations < MIN_TIMES as f64 {
        return None;
    }
    let share = |part: &Part, time: Seconds| time / (part.span - pauses).max(span / 2.0);
    let usual = |of: fn(&Part) -> Seconds| stats::median(parts.iter().map(|p| share(p, of(p))));
    let (rest, cpu, gpu) = (usual(|p| p.rest)?, usual(|p| p.cpu)?, usual(|p| p.gpu)?);
    let standings = std::iter::zip(paced, &parts).map(|(&Paced { who, process, .. }, part)| {
        let mut ops = process
            .members
            .iter()
            .flat_map(|member| member.ops.iter().rev().take(RECENT));
        let can_hide_any = ops.any(|op| op.ran_unseen);
        let late = (share(part, part.rest) - rest).max(0.0);
        let gpu = (share(part, part.gpu) - gpu).clamp(0.0, late);
        Standing {
            who,
            rest: share(part, part.rest).min(1.0),
            late,
            cpu: (share(part, part.cpu) - cpu).clamp(0.0, late - gpu),
            gpu,
            blind: share(part, part.blind),
            ceiling: 0.0,
            long: share(part, part.long),
            long_ceiling: share(
                part,
                part.long + if can_hide_any { part.blind } else { 0.0 },
            ),
            pauses: part.pauses,
            typical: part.typical,
            gross: share(part, part.rest + part.pauses),
            operations: part.operations,
        }
    });
    let mut standings: Vec<Standing> = standings.collect();
    standings.sort_by(|a, b| b.rest.total_cmp(&a.rest));
    let (mut ceiling, mut long_ceiling) = (0.0_f64, 0.0_f64);
    for standing in standings.iter_mut().rev() {
        ceiling = ceiling.max(standing.rest + standing.blind);
        long_ceiling = long_ceiling.max(standing.long_ceiling);
        (standing.ceiling, standing.long_ceiling) = (ceiling, long_ceiling);
    }
    Some(Survey { span, standings })
}

/// One process's sums over a span.
#[derive(Debug)]
struct Part {
    span: Seconds,
    operations: u64,
    rest: Seconds,
    long: Seconds,
    pauses: Seconds,
    typical: Seconds,
    blind: Seconds,
    cpu: Seconds,
    gpu: Seconds,
}

impl Part {
    fn new(paced: &Paced<'_>, (from, before): (Seconds, Pace)) -> Option<Self> {
        let process = paced.process;
        let &(until, after) = process.paces.last()?;
        let since = |of: &dyn Fn(&Pace) -> u64| of(&after).saturating_sub(of(&before));
        let counts: [u64; REST_CLASSES] = std::array::from_fn(|c| since(&|pace| pace.rests[c]));
        let sums: [Seconds; REST_CLASSES] =
            std::array::from_fn(|c| seconds(since(&|pace| pace.rests_ns[c])));
        let operations = since(&|pace| pace.operations);

        let chore = if process.rank == Some(0) {
            FIRST_RANKS_CHORE
        } else {
            CHORE
        };
        let period = || *paced.period.get_or_init(|| History::of(process).period());
        let is_rare = |times: f64| {
            times * FAR_APART < until - from || times * RARE < operations as f64 / period() as f64
        };
        let is_pause = |&class: &usize| {
            // Rests of one length may fall into two classes.
            let count = |classes: &[u64]| classes.iter().fold(0_u64, |a, &b| a.saturating_add(b));
            let around = count(&counts[class - 1..(class + 2).min(REST_CLASSES)]);
            let is_long = sums[class] >= chore * counts[class] as f64 && counts[class] > 0;
            let is_no_accident = sums[class] >= LONG * counts[class] as f64;
            let times = if is_no_accident {
                MIN_LONG_TIMES
            } else {
                MIN_TIMES
            };
            count(&counts[class - 1..]) < times || (is_long && is_rare(around as f64))
        };
        let pauses = (1..REST_CLASSES)
            .filter(is_pause)
            .map(|class| sums[class])
            .sum();
        let usual = (0..REST_CLASSES).filter(|class| *class == 0 || !is_pause(class));
        let long = usual.clone().filter(|&class| class >= SEEN_CLASS);
        let main = stats::least(usual, |&class| -sums[class])?;
        Some(Self {
            typical: sums[main] / counts[main].max(1) as f64,
            span: until - from,
            operations,
            rest: sums.iter().sum::<Seconds>() - pauses,
            long: long.map(|class| sums[class]).sum(),
            pauses,
            blind: seconds(since(&|pace| pace.blind_ns)),
            cpu: seconds(since(&|pace| pace.cpu_ns)),
            gpu: seconds(since(&|pace| pace.gpu_ns)),
        })
    }
}
