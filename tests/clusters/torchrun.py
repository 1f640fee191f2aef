"""Stands in for torchrun: two ranks on each of two nodes, over the stand-in torch.distributed.

Rank 3 hangs in its loader once the file `hang` exists.
"""

import os
import signal
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

from torch import distributed as dist

PER_NODE = 2
STEPS = 3000
JOB = os.environ.get("SLURM_JOB_ID") or os.environ["FABTRACE_JOB_ID"]
NODE = int(os.environ.get("SLURM_NODEID") or os.environ["NODE_INDEX"])


def next_batch(rank):
    time.sleep(0.05)
    if rank == 3 and Path("hang").exists():
        time.sleep(300)


def train(rank, size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    board = Path(f"board-{JOB}")
    board.mkdir(exist_ok=True)
    dist.init_process_group(rank, board)
    world = dist.Group(zlib.crc32(JOB.encode()), "default_pg", list(range(size)))
    for step in range(STEPS):
        next_batch(rank)
        dist.all_reduce(1024, world)
        dist.synchronize()
        if step == 20:
            (board / "warm").touch()
    os._exit(0)


def end_ranks(*_):
    """Ends the ranks and, as torchrun does, waits for them."""
    for child in children:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGTERM)
            os.waitpid(child, 0)
    sys.exit(1)


children = []
for local in range(PER_NODE):
    if not (pid := os.fork()):
        train(NODE * PER_NODE + local, 2 * PER_NODE)
    children.append(pid)
signal.signal(signal.SIGTERM, end_ranks)
while children:
    pid, status = os.wait()
    children.remove(pid)
    if status:
        end_ranks()
