//! The wait-for graph, and where its paths end.
//!
//! A collective is a node of its own, between those who wait in it and those whom it lacks, so the
//! graph grows linearly with the job.

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::Dfs;

use super::waits::{Awaited, Hang};
use crate::job::Who;

#[derive(Debug, Clone, Copy)]
enum Node {
    Process(Who),
    Gathering(usize),
    /// The message of this wait, which is stuck between two running processes.
    Wire(usize),
    /// Between those who listen in vain and those who should dial them.
    Dialers,
    /// Any rank that is not on record.
    Unknown,
    /// Leads to every blocked process.
    Start,
}

/// What the blocked processes are waiting for in the end.
#[derive(Debug, Default)]
pub(super) struct Ends {
    /// Processes that had stopped or ended.
    pub(super) silent: Vec<Who>,
    /// Processes that ran and waited for nothing.
    pub(super) idle: Vec<Who>,
    /// Indices of the waits of processes that wait for nothing but their own turn.
    pub(super) turns: Vec<usize>,
    /// Indices of waits for a message that both ends have posted.
    pub(super) wires: Vec<usize>,
    /// Whether some wait leads off the record.
    pub(super) unknown: bool,
    /// Whether some processes wait for each other in more than one operation.
    pub(super) tangled: bool,
    /// Processes that wait for each other and for nothing else,
    pub(super) circle: Vec<Who>,
    /// and the gatherings in which they do.
    pub(super) circle_gatherings: Vec<usize>,
}

pub(super) fn ends(hang: &Hang<'_>) -> Ends {
    let (graph, start) = build(hang);
    let mut search = Dfs::new(&graph, start);
    while search.next(&graph).is_some() {}

    let components = kosaraju_scc(&graph);
    let mut component_of = vec![0; graph.node_count()];
    for (number, nodes) in components.iter().enumerate() {
        nodes
            .iter()
            .for_each(|node| component_of[node.index()] = number);
    }
    let mut turn_of = vec![None; hang.job.processes.len()];
    for (at, wait) in hang.waits.iter().enumerate() {
        let is_older = |other: usize| hang.waits[other].since > wait.since;
        if matches!(wait.on, Awaited::Turn(..)) && turn_of[wait.who].is_none_or(is_older) {
            turn_of[wait.who] = Some(at);
        }
    }
    let mut ends = Ends::default();
    for (number, nodes) in components.iter().enumerate() {
        let mut successors = nodes.iter().flat_map(|&node| graph.neighbors(node));
        let leads_on = successors.any(|next| component_of[next.index()] != number);
        if !search.discovered.contains(nodes[0].index()) {
            continue;
        }
        ends.tangled |= nodes.len() > 1 && is_tangled(&graph, nodes, &component_of);
        if leads_on {
            continue;
        }
        for &node in nodes {
            let waits = graph.neighbors(node).next().is_some();
            match graph[node] {
                Node::Process(who) if waits => ends.circle.push(who),
                Node::Process(who) if hang.fell_silent(who) => ends.silent.push(who),
                Node::Process(who) if turn_of[who].is_some() => ends.turns.extend(turn_of[who]),
                Node::Process(who) if hang.is_witness(who) => ends.idle.push(who),
                Node::Process(_) | Node::Unknown => ends.unknown = true,
                Node::Dialers => ends.unknown |= !waits,
                Node::Gathering(at) => ends.circle_gatherings.push(at),
                Node::Wire(at) => ends.wires.push(at),
                Node::Start => {}
            }
        }
    }
    for list in [
        &mut ends.silent,
        &mut ends.idle,
        &mut ends.turns,
        &mut ends.wires,
        &mut ends.circle,
    ] {
        list.sort_unstable();
    }
    ends
}

/// Whether the processes of a component wait in a collective and also in something else.
fn is_tangled(graph: &DiGraph<Node, ()>, nodes: &[NodeIndex], component_of: &[usize]) -> bool {
    let is_process = |node: &NodeIndex| matches!(graph[*node], Node::Process(_));
    let gatherings = nodes.iter().filter(|node| !is_process(node)).count();
    let is_inside = |node: &NodeIndex| component_of[node.index()] == component_of[nodes[0].index()];
    let processes = nodes.iter().copied().filter(is_process);
    let mut awaited = processes.flat_map(|node| graph.neighbors(node));
    gatherings > 1 || (gatherings == 1 && awaited.any(|node| is_process(&node) && is_inside(&node)))
}

fn build(hang: &Hang<'_>) -> (DiGraph<Node, ()>, NodeIndex) {
    let job = hang.job;
    let mut graph = DiGraph::new();
    let processes: Vec<NodeIndex> = (0..job.processes.len())
        .map(|who| graph.add_node(Node::Process(who)))
        .collect();
    let unknown = graph.add_node(Node::Unknown);
    let start = graph.add_node(Node::Start);

    let dialers = graph.add_node(Node::Dialers);
    for who in hang.missing_dialers() {
        graph.add_edge(dialers, processes[who], ());
    }

    let mut gatherings = Vec::new();
    // Of two ranks in one process, one may wait for the other.
    let mut absent_from = vec![Vec::new(); processes.len()];
    for (at, gathering) in hang.gatherings.iter().enumerate() {
        let node = graph.add_node(Node::Gathering(at));
        gatherings.push(node);
        let full = gathering.lacking().next().is_none();
        // A rank that fell silent holds a collective up even if it had enqueued it.
        let silent = job
            .seats(gathering.comm)
            .filter(|s| hang.fell_silent(s.who));
        let present = gathering.present.iter().filter(|_| full);
        for seat in silent.chain(present.copied()).chain(gathering.lacking()) {
            graph.add_edge(node, processes[seat.who], ());
        }
        if full && gathering.incomplete {
            graph.add_edge(node, unknown, ());
        }
        (gathering.absent.iter()).for_each(|seat| absent_from[seat.who].push(at));
    }

    for (at, wait) in hang.waits.iter().enumerate() {
        let target = match wait.on {
            Awaited::Gathering(at) => gatherings[at],
            Awaited::Partner(seat, _) | Awaited::Half(seat) | Awaited::Turn(seat, _) => {
                processes[seat.who]
            }
            Awaited::Unrecorded(who) => who.map_or(unknown, |who| processes[who]),
            Awaited::SetUp(set_up) => match set_up.peer {
                Some(peer)
                    if hang.is_witness(job.who(peer)) && job[job.who(peer)].has_open_work() =>
                {
                    graph.add_node(Node::Wire(at))
                }
                Some(peer) => processes[job.who(peer)],
                None => dialers,
            },
            Awaited::Flow(route) if hang.is_witness(route.from.who) => {
                graph.add_node(Node::Wire(at))
            }
            Awaited::Flow(route) => processes[route.from.who],
            Awaited::Wire(end, _) if hang.is_witness(job.peer(end)) => {
                graph.add_node(Node::Wire(at))
            }
            Awaited::Message(end, _) | Awaited::Wire(end, _) => processes[job.peer(end)],
        };
        let on_itself = match wait.on {
            Awaited::Gathering(at) => absent_from[wait.who].contains(&at),
            on => matches!(on, Awaited::Turn(..)),
        };
        if !on_itself {
            graph.add_edge(processes[wait.who], target, ());
        }
        if wait.blocked {
            graph.add_edge(start, target, ());
        }
    }
    (graph, start)
}
