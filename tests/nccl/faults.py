"""Checks under real NCCL that a job survives faults and its own habits, on one GPU.

    python3 tests/nccl/faults.py target/dist/lib/libnccl-net-fabtrace.so

The cases run side by side, two ranks each, and all but one have every sink on. Each rank takes
itself for a host of its own, so every byte crosses the network, on loopback.
"""

import datetime
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import loaded_release, variables

RANKS = 2
TIMEOUT_S = 50
# Generous: it includes NCCL's own teardown, on a GPU that all ranks take turns on.
PROMPT_S = 10


class Rank:
    """One process of a case. It talks to the other through files in its working folder."""

    def __init__(self):
        import torch

        self.torch, self.dist = torch, torch.distributed
        self.index = int(os.environ["RANK"])
        self.gpu = torch.device("cuda:0")
        self.groups_made = 0

    def join(self):
        self.groups_made += 1
        self.dist.init_process_group(
            "nccl",
            f"file://{Path.cwd()}/store{self.groups_made}",
            datetime.timedelta(seconds=2 * TIMEOUT_S),
            RANKS,
            self.index,
            device_id=self.gpu,
        )
        self.check_sum(2)
        self.check_sum(1 << 20)

    def check_sum(self, count, group=None):
        values = self.torch.arange(count, device=self.gpu)
        total = values + self.index
        # Only this form gives PyTorch the chance to raise NCCL's error.
        self.dist.all_reduce(total, group=group, async_op=True).wait()
        assert self.torch.equal(total, RANKS * values + sum(range(RANKS)))

    def meet(self, name):
        Path(f"{name}.{self.index}").touch()
        while not all(Path(f"{name}.{rank}").exists() for rank in range(RANKS)):
            time.sleep(0.01)

    def abort(self):
        began = time.monotonic()
        self.dist.distributed_c10d._abort_process_group()
        self.torch.cuda.synchronize()
        took = time.monotonic() - began
        assert took < PROMPT_S, took
        return f"{took:.2f} s"


def since_death():
    """Checks that the log names the process that died, and did so promptly."""
    died, pid = Path("death").read_text().split()
    took = time.time() - float(died)
    assert took < PROMPT_S and f"pid {pid}" in Path("0.log").read_text(), took
    return f"{took:.2f} s after the kill"


def killed_in_silence(rank):
    rank.dist.all_reduce(rank.torch.ones(1 << 20, device=rank.gpu), async_op=True)
    while "the peer's process has ended" not in Path("0.log").read_text():
        time.sleep(0.01)
    return f"warned {since_death()}, and an abort took {rank.abort()}"


def killed(rank):
    rank.join()
    rank.meet("joined")
    if rank.index == 1:
        time.sleep(0.5)
        Path("death").write_text(f"{time.time()} {os.getpid()}")
        os.kill(os.getpid(), signal.SIGKILL)
    # NCCL 2.27 drops a transport's error, and leaves the operation hanging.
    if loaded_release() < 22800:
        return killed_in_silence(rank)
    try:
        rank.check_sum(1 << 20)
    except rank.dist.DistBackendError as error:
        assert "ncclRemoteError" in str(error), error
        return f"raised ncclRemoteError {since_death()}"
    raise AssertionError("an all-reduce finished without its peer")


def aborted(rank):
    took = []
    # First with data on the wire, and then with a peer that never comes.
    for both in (True, False):
        rank.join()
        values = rank.torch.ones(1 << 29, device=rank.gpu)
        rank.meet(f"joined-{both}")
        if both or rank.index == 0:
            work = rank.dist.all_reduce(values, async_op=True)
            time.sleep(0.1)
            assert not work.is_completed()
        if rank.index == 0:
            took.append(rank.abort())
        rank.meet(f"aborted-{both}")
        if rank.index == 1:
            took.append(rank.abort())
    rank.join()
    rank.dist.destroy_process_group()
    return f"aborts took {' and '.join(took)}, and a new communicator is exact"


def recreated(rank):
    rounds = 3
    for _ in range(rounds):
        rank.join()
        group = rank.dist.new_group(list(range(RANKS)))
        rank.check_sum(1 << 16, group)
        rank.dist.destroy_process_group(group)
        rank.check_sum(1 << 16)
        rank.dist.destroy_process_group()
    return f"{2 * rounds} communicators were exact"


def forked(rank):
    rank.join()
    counts, epochs = [1 << power for power in range(0, 20, 4)], 3
    loader = rank.torch.utils.data.DataLoader(counts, num_workers=2, multiprocessing_context="fork")
    seen = []
    for _ in range(epochs):
        for count in map(int, loader):
            rank.check_sum(count)
            seen.append(count)
    assert seen == counts * epochs
    rank.dist.destroy_process_group()
    return f"{len(seen)} batches from forked workers were exact"


def unobserved(rank):
    """The profiler is loaded and asks for no steps, which NCCL 2.27's callback does not expect."""
    rank.join()
    rank.dist.destroy_process_group()
    return "exact with no sink"


# Each case's own variables, and the exit codes of its ranks.
CASES = {
    killed: ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, [0, -signal.SIGKILL]),
    # If PyTorch's watchdog sees the peer's abort first, ours waits four times this long for it.
    aborted: ({"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}, [0, 0]),
    recreated: ({}, [0, 0]),
    forked: ({}, [0, 0]),
    unobserved: ({"FABTRACE_SINKS": "none"}, [0, 0]),
}


def start(library, folder, case, rank):
    settings = {
        **variables(library, rank),
        # Otherwise PyTorch's watchdog ends the process at the first error.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "FABTRACE_SINKS": "recorder,nvtx,lttng,perfetto,prometheus,log",
        "FABTRACE_PROMETHEUS_ADDR": "127.0.0.1:0",
        "FABTRACE_DIR": "out",
        "FABTRACE_RUN_DIR": str(folder / "run"),
        **CASES[case][0],
    }
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-u", Path(__file__).resolve(), "--case", case.__name__]
    with (folder / f"{rank}.log").open("w") as log:
        return subprocess.Popen(command, cwd=folder, env=settings, stdout=log, stderr=log)


def run(library, root):
    jobs = {
        case: [start(library, root / case.__name__, case, rank) for rank in range(RANKS)]
        for case in CASES
    }
    everyone = [rank for ranks in jobs.values() for rank in ranks]
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline and any(rank.poll() is None for rank in everyone):
        time.sleep(0.1)
    codes = {case: [rank.poll() for rank in ranks] for case, ranks in jobs.items()}
    for rank in everyone:
        rank.kill()
        rank.wait()
    failed = [case for case in CASES if codes[case] != CASES[case][1]]
    for case in CASES:
        folder = root / case.__name__
        if case in failed:
            print(f"{case.__name__}: FAILED with exit codes {codes[case]} (None is a hang)")
            for log in sorted(folder.glob("*.log")):
                print(log.read_text()[-2500:])
        else:
            print(f"{case.__name__}: {(folder / 'result.0').read_text()}")
    return bool(failed)


def main():
    match sys.argv[1:]:
        case ["--case", name]:
            faulthandler.enable()
            faulthandler.dump_traceback_later(TIMEOUT_S - 3)
            rank = Rank()
            case = next(case for case in CASES if case.__name__ == name)
            Path(f"result.{rank.index}").write_text(case(rank))
        case [library]:
            with tempfile.TemporaryDirectory() as folder:
                sys.exit(run(Path(library).resolve(), Path(folder)))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
