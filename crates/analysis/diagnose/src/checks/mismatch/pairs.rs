//! Sends and receives whose sizes differ.

use fabtrace_sink::event::Func;
use rustc_hash::FxHashMap;

use crate::checks::habit;
use crate::job::{Comm, Job, Seat};
use crate::summary::Op;
use crate::{Finding, Kind, Seconds, stats};

const ADVICE: &str = "A send and its receive must have the same size. Look for split sizes or a \
    tensor shape that the two ranks work out separately.";

/// A send and its receive.
type Pair<'a> = [(Seat<'a>, &'a Op); 2];

/// The earliest, and when it was posted.
pub(super) fn find(job: &Job) -> Option<(Seconds, Finding)> {
    let posted = |pair: &Pair<'_>| pair[0].1.start.min(pair[1].1.start);
    let disputes = job.numbered_comms().filter_map(|comm| {
        let unequal = unequal(job, comm);
        let first = *stats::least(&unequal, |pair| posted(pair))?;
        Some((comm, first, unequal))
    });
    let (comm, first, unequal) = stats::least(disputes, |(_, first, _)| posted(first))?;
    Some((posted(&first), describe(job, comm, first, &unequal)))
}

fn unequal<'a>(job: &'a Job, comm: &'a Comm) -> Vec<Pair<'a>> {
    // The profiler numbers these itself, so the numbers agree only if it has seen them all.
    let seats = job.seats(comm).filter(|seat| seat.member.counted_all);
    let halves = |func| {
        let ops = (seats.clone()).flat_map(|seat| seat.member.ops.iter().map(move |op| (seat, op)));
        ops.filter(move |(_, op)| op.func == func && op.numbered)
    };
    let sends = halves(Func::Send).map(|(s, op)| ((Some(s.member.rank), op.peer, op.seq), (s, op)));
    let sends: FxHashMap<_, _> = sends.collect();
    let pairs = halves(Func::Recv).filter_map(|(seat, recv)| {
        let send = sends.get(&(recv.peer, Some(seat.member.rank), recv.seq))?;
        Some([*send, (seat, recv)])
    });
    pairs
        .filter(|[send, recv]| send.1.bytes != recv.1.bytes)
        .collect()
}

fn describe(job: &Job, comm: &Comm, first: Pair<'_>, unequal: &[Pair<'_>]) -> Finding {
    let [(sender, send), (receiver, recv)] = first;
    // An all-to-all with wrong sizes puts one rank at odds with several others, or with itself.
    let rivals = |(seat, op): (Seat<'_>, &Op)| {
        let is_in = |half: &(Seat<'_>, &Op)| half.0.who == seat.who && half.1.launch == op.launch;
        let pairs = unequal.iter().filter(|pair| pair.iter().any(is_in));
        let ranks = pairs.flatten().map(|(other, _)| other.member.rank);
        let rivals: Vec<i32> = ranks.collect();
        let is_other = |rank: &i32| ![sender.member.rank, receiver.member.rank].contains(rank);
        let with_itself = rivals.chunks(2).any(|pair| pair[0] == pair[1]);
        with_itself || rivals.iter().any(is_other)
    };
    let by_rivals = match sender.member.rank == receiver.member.rank {
        true => Some(0),
        false => stats::sole((0..2).filter(|&side| rivals(first[side]))),
    };
    let by_habit = || habit::sole_unusual(&first.map(|(seat, op)| (&job[seat.who], op)));
    let (odd, why) = match by_rivals {
        Some(side) => (
            Some(side),
            "Its other sends or receives of that launch disagree too.",
        ),
        None => match by_habit() {
            Some(side) => (
                Some(side),
                "Its size differs from the one that it used before.",
            ),
            None => (
                None,
                "Nothing shows which of them is wrong, so neither is named.",
            ),
        },
    };
    let name = |side: usize| match odd == Some(side) {
        true => job.name(first[side].0),
        false if sender.member.rank == receiver.member.rank => "it".to_owned(),
        false => job.short_name(first[side].0),
    };
    let summary = format!(
        "{} posted {send} of {}{} where {} posted a Recv of {}.",
        name(0),
        send.arguments(),
        job.on_comm(comm),
        name(1),
        recv.arguments(),
    );
    let odd = odd.map(|side| first[side].0);
    let why = match odd {
        Some(seat) => format!("{} is the odd one out. {why}", job.short_name(seat)),
        None => why.to_owned(),
    };
    Finding::new(Kind::Mismatch, summary, ADVICE)
        .blaming(job.blame(odd.as_slice()))
        .citing(send, [sender])
        .citing(recv, [receiver])
        .because(why)
}
