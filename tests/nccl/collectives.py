"""Checks the profiler under real NCCL, with four ranks on one GPU.

    python3 tests/nccl/collectives.py target/dist/lib/libnccl-net-fabtrace.so

Each rank takes itself for a host of its own, so every byte crosses the network, on loopback.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from common import loaded_release, variables

RANKS = 4
REPLAYS = 3
TIMEOUT_S = 100
# How many times an operation's bytes cross the network, where that is not once.
COPIES = {
    "AllReduce": 2 * (RANKS - 1),
    "AllGather": RANKS * (RANKS - 1),
    "ReduceScatter": RANKS * (RANKS - 1),
    "Reduce": RANKS - 1,
    "Broadcast": RANKS - 1,
}
# The second is what the default sinks want, which takes the profiler's short path.
CASES = {
    "kernels": {"FABTRACE_KERNEL_EVENTS": "on"},
    "default": {"FABTRACE_LOG_FILTER": "op_,send_complete,recv_complete"},
    "socket": {"NCCL_NET_PLUGIN": "none", "NCCL_NET": "Socket"},
}


@dataclass
class Release:
    """What a release of NCCL, such as 23007, reports."""

    number: int

    @property
    def marks_graphs(self):
        return self.number >= 22800

    @property
    def hides_broadcasts(self):
        return 22902 <= self.number <= 23203

    @property
    def hides_batched_p2p(self):
        return self.number < 22800

    @property
    def counts_sends_to_self(self):
        return self.number >= 23100


def pass_on(dist, rank, output, input_):
    transfers = [
        dist.P2POp(dist.isend, input_, (rank + 1) % RANKS),
        dist.P2POp(dist.irecv, output, (rank - 1) % RANKS),
    ]
    for request in dist.batch_isend_irecv(transfers):
        request.wait()


def all_to_all_among_peers(dist, rank, outputs, inputs):
    """Leaves out the send to self, after which NCCL misreports kernel channels."""
    transfers = [
        dist.P2POp(call, parts[peer], peer)
        for peer in range(RANKS)
        if peer != rank
        for call, parts in ((dist.isend, inputs), (dist.irecv, outputs))
    ]
    for request in dist.batch_isend_irecv(transfers):
        request.wait()


def gather_and_scatter(torch, rank, parts, whole):
    """Calls NCCL's own functions of 2.28 and later, which PyTorch does not use."""
    nccl, pointer = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p
    backend = torch.distributed.group.WORLD._get_backend(whole.device)
    float32, root, count = 7, 3, ctypes.c_size_t(parts[0].numel())
    rest = (count, float32, root, pointer(backend._comm_ptr()), pointer(None))
    first, second, all_parts = (pointer(it.data_ptr()) for it in (*parts[:2], whole))
    parts[0].fill_(10 + rank)
    assert nccl.ncclGather(first, all_parts, *rest) == 0
    assert nccl.ncclScatter(all_parts, second, *rest) == 0
    assert bool((parts[1] == 10 + rank).all())


def work(store):
    import torch
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    gpu = torch.device("cuda:0")
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=RANKS, device_id=gpu)
    total = sum(range(1, RANKS + 1))
    for count in (2, 1 << 18):
        mine = torch.full((count * RANKS,), rank + 1.0, device=gpu)
        ranks = torch.arange(1.0, RANKS + 1, device=gpu).repeat_interleave(count)
        out = torch.empty_like(mine)
        dist.all_gather_into_tensor(out, mine[:count])
        assert torch.equal(out, ranks)
        all_to_all_among_peers(dist, rank, out.copy_(mine).chunk(RANKS), mine.chunk(RANKS))
        assert torch.equal(out, ranks)
        pass_on(dist, rank, out, mine)
        assert bool((out == (rank - 1) % RANKS + 1).all())
        dist.reduce_scatter_tensor(out[:count], mine)
        assert bool((out[:count] == total).all())
        dist.reduce(out.copy_(mine), dst=1)
        assert rank != 1 or bool((out == total).all())
        dist.all_reduce(mine)
        assert bool((mine == total).all())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(mine)
    for _ in range(REPLAYS):
        graph.replay()
    assert bool((mine == total * RANKS**REPLAYS).all())
    # NCCL keeps a communicator for as long as a graph uses it.
    del graph

    dist.all_to_all_single(out, mine.fill_(rank + 1))
    assert torch.equal(out, ranks)
    dist.all_reduce(mine)
    assert bool((mine == total).all())
    if loaded_release() >= 22800:
        gather_and_scatter(torch, rank, mine.chunk(RANKS), out)
    # This comes last, because some releases misreport every kernel channel after it.
    dist.broadcast(out.fill_(rank), src=2)
    assert bool((out == 2).all())
    Path(store).with_name(f"release.{rank}").write_text(str(loaded_release()))
    dist.destroy_process_group()


def start(library, folder, settings):
    shared = {
        "FABTRACE_SINKS": "log",
        "FABTRACE_LOG_FORMAT": "json",
        "FABTRACE_LOG_FILTER": "trace",
        "FABTRACE_DIR": str(folder),
        **settings,
    }
    folder.mkdir(parents=True)
    command = [sys.executable, __file__, "--store", folder / "store"]
    return [subprocess.Popen(command, env=variables(library, n) | shared) for n in range(RANKS)]


def read(folder):
    events = defaultdict(list)
    for path in folder.glob("*.jsonl"):
        for line in path.read_text().splitlines():
            event = json.loads(line)
            events[event["target"]].append(event)
    return events


def bytes_by_op(events):
    totals = Counter()
    for event in events:
        totals[event["op"]] += event["bytes"]
    return totals


def check_operations(events, ops, release):
    """Every operation ends well, and has children unless NCCL shows none of its work."""
    assert not events["dropped"]
    assert {op["func"] for op in ops.values()} == {*COPIES, "Send", "Recv"}
    assert sum(op["graph"] for op in ops.values()) == RANKS * REPLAYS * release.marks_graphs
    assert sorted(end["op"] for end in events["op_complete"]) == sorted(ops)
    for end in events["op_complete"]:
        assert end["outcome"] == "ok", end
        assert 0 < end["start_ns"] <= end["active_ns"] <= end["end_ns"], end
        op = ops[end["op"]]
        is_unseen = is_copy(op) and not release.counts_sends_to_self
        if not op["may_be_hidden"]:
            assert (end["children"] == 0) == (is_unseen or is_hidden(op, release)), end
    assert all(end["outcome"] == "ok" for end in events["span_complete"])
    return f"{len(ops)} operations"


def is_copy(op):
    return op["func"] in ("Send", "Recv") and op["peer"] == op["rank"]


def is_hidden(op, release):
    return op["func"] == "Broadcast" and release.hides_broadcasts


def mark_batched(ops, release):
    """Marks the P2p operations that share a launch with another of their direction."""
    counts = Counter((op["rank"], op["launch"], op["func"]) for op in ops.values())
    for op in ops.values():
        is_batched = counts[op["rank"], op["launch"], op["func"]] > 1
        op["may_be_hidden"] = is_batched and release.hides_batched_p2p


def name_operations(ops):
    """Gives the parts of one collective, or a send and its receive, the same name."""
    names, repeats = {}, Counter()
    for id_, op in ops.items():
        ends = (op["rank"], op["peer"])
        pair = {"Send": ends, "Recv": ends[::-1]}.get(op["func"])
        name = (op["comm"], pair or op["func"], op["seq"])
        repeats[name, op["rank"], op["func"]] += 1
        names[id_] = (*name, repeats[name, op["rank"], op["func"]])
    return names


def check_bytes(ops, sent, received):
    """What the ranks sent for an operation is what they received, and what its algorithm needs."""
    names = name_operations(ops)
    totals = defaultdict(lambda: [0, 0])
    for id_ in ops:
        totals[names[id_]][0] += sent[id_]
        totals[names[id_]][1] += received[id_]
    exact = set()
    for id_, op in ops.items():
        out, back = totals[names[id_]]
        payload = 0 if is_copy(op) else op["bytes"] * COPIES.get(op["func"], 1)
        assert out == back and out >= payload, (op, out, back)
        # The low-latency protocols add flags. P2p does not name its protocol.
        if op["protocol"] == "SIMPLE" or (not op["protocol"] and op["bytes"] >= 1 << 20):
            assert out == payload, (op, out)
            exact.add(op["func"])
    assert exact
    return f"{sum(sent.values())} bytes add up (to the byte for {', '.join(sorted(exact))})"


def check_join(events, ops, release):
    """Both ends of every message name the same operation."""
    names = name_operations(ops)
    if release.hides_broadcasts or release.hides_batched_p2p:
        names |= {id_: "hidden" for id_, op in ops.items() if op["may_be_hidden"]} | {0: "hidden"}
    sends, recvs = (
        {(end["conn"], end["msg"]): names[end["op"]] for end in events[kind]}
        for kind in ("send_complete", "recv_complete")
    )
    assert sends and sends == recvs
    return f"{len(sends) + len(recvs)} requests joined"


def check_kernels(events, ops, release):
    """Every channel has a duration within its operation's, until NCCL's counts are skewed."""
    ends = {end["op"]: end for end in events["op_complete"]}
    channels = Counter(run["op"] for run in events["kernel_channel"])
    skewed, left_out = set(), 0
    for id_, op in ops.items():
        if is_copy(op) and not release.counts_sends_to_self:
            skewed.add(op["rank"])
        elif op["rank"] in skewed:
            left_out += op["channels"] - channels[id_]
        else:
            assert channels[id_] == op["channels"], op
    assert left_out > 0 or release.counts_sends_to_self
    for run in events["kernel_channel"]:
        assert run["outcome"] == "ok" and run["gpu_start_ns"] > 0, run
        assert run["end_ns"] - run["start_ns"] == run["gpu_end_ns"] - run["gpu_start_ns"] > 0, run
        assert ends[run["op"]]["start_ns"] < run["end_ns"] <= ends[run["op"]]["end_ns"], run
    return f"{channels.total()} kernel channels timed ({left_out} left out after a send to self)"


def check(case, folder):
    events = read(folder)
    ops = {op["op"]: op for op in events["op_start"]}
    release = Release(int((folder / "release.0").read_text()))
    mark_batched(ops, release)
    seen = [f"NCCL {release.number}", check_operations(events, ops, release)]
    ops = {id_: op for id_, op in ops.items() if not is_hidden(op, release)}
    ours = [bytes_by_op(events[kind]) for kind in ("send_complete", "recv_complete")]
    nccls = [
        bytes_by_op(step for step in events["proxy_step_state"] if step["state"] == state)
        for state in ("send_wait", "recv_flush_wait")
    ]
    shown = {id_: op for id_, op in ops.items() if not op["may_be_hidden"]}
    if case == "socket":
        assert not events["send_complete"]
        assert bool(events["kernel_channel"]) == (release.number >= 23100)
        return [*seen, check_bytes(shown, *nccls)]
    seen += [check_join(events, ops, release), check_bytes(shown, *ours)]
    if case == "kernels":
        for totals in ours if release.hides_broadcasts or release.hides_batched_p2p else ():
            del totals[0]
        assert ours == nccls
        seen.append(check_kernels(events, ops, release))
    return seen


def run(library, folder):
    # NCCL picks its protocols by the link, but only the simple one sends nothing but payload.
    simple = {"NCCL_PROTO": "Simple"}
    jobs = {
        case: start(library, folder / case, settings if case == "kernels" else settings | simple)
        for case, settings in CASES.items()
    }
    deadline = time.monotonic() + TIMEOUT_S
    try:
        for case, ranks in jobs.items():
            codes = [rank.wait(max(0, deadline - time.monotonic())) for rank in ranks]
            assert codes == [0] * RANKS, (case, codes)
    finally:
        for ranks in jobs.values():
            for rank in ranks:
                rank.kill()
    for case in jobs:
        print(f"{case}: {', '.join(check(case, folder / case))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", type=Path)
    parser.add_argument("--keep", type=Path, help="a new folder for the logs")
    parser.add_argument("--store", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.store:
        work(args.store)
    else:
        with tempfile.TemporaryDirectory() as folder:
            run(args.library.resolve(), args.keep or Path(folder))


if __name__ == "__main__":
    main()
