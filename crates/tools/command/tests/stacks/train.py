"""A job of four ranks, of which rank 2 has a fault. The tests find lines by their comments.

train.py FAULT FOLDER
"""

import ctypes
import itertools
import os
import signal
import sys
import time
from pathlib import Path

from torch import distributed as dist

FAULT, BOARD = sys.argv[1:]
PR_SET_PDEATHSIG, PR_SET_DUMPABLE = 1, 4


def strikes(fault):
    return (FAULT, rank, step) == (fault, 2, 12)


def next_batch():
    secret = "a value that no stack may hold"
    if strikes("locked"):
        ctypes.PyDLL(None).sleep(5)
    if any(map(strikes, ["loader", "private", "late", "locked"])):
        time.sleep(200 + len(secret))  # loader
    if strikes("crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if (FAULT, rank) == ("slow", 2):
        time.sleep(0.2)  # slow
    while (FAULT, rank, step) == ("late", 2, 8) and not Path(BOARD, "go").exists():
        time.sleep(0.01)


def reduce_metrics():
    if not strikes("skip"):
        dist.all_reduce(2048 if strikes("shape") else 4096, world)  # metrics


def clip_gradients():
    for group in (world, pair) if strikes("order") else (pair, world):
        dist.all_reduce(1, group)  # clip


def train():
    next_batch()
    dist.all_reduce(1 << 20, world)
    clip_gradients()
    reduce_metrics()
    dist.synchronize()  # wait


for rank in range(4):
    if not os.fork():
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, FAULT != "private")
        os.environ.update(RANK=str(rank), WORLD_SIZE="4")
        if "CUDA" in os.environ:
            ctypes.CDLL(os.environ["CUDA"])
        dist.init_process_group(rank, BOARD)
        world = dist.Group(1, "default_pg", [0, 1, 2, 3])
        pair = dist.Group(2 + rank // 2, "mesh_tp", [rank & 2, rank | 1])
        while FAULT == "crash" and not Path(BOARD, "go").exists():
            time.sleep(0.01)
        for step in itertools.islice(itertools.count(), 20_000):
            train()
            if step == 8:
                Path(BOARD, f"warm-{rank}").touch()
os.wait()
time.sleep(0.5)
sys.exit(7)
