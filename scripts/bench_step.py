"""Measures what the recorder adds to a training step, by switching it on and off in one job.

    fabtrace run --profiler-only -- torchrun --nproc-per-node 2 scripts/bench_step.py

With the recorder off, the profiler asks NCCL for no events. It needs `fabtrace` on the PATH, and
NCCL before 2.31, since later ones cannot switch kernel events off.
"""

import os
import statistics
import subprocess
import time

import torch
import torch.distributed as dist
from torch import nn

ROUNDS, STEPS = 24, 6
# How long a switch takes to reach NCCL.
SETTLE_S = 0.06


def main() -> None:
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo"}
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl", device_id=gpu)
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 2).to(gpu))
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(16, 256, 512, device=gpu)

    def step_seconds(state: str) -> float:
        if dist.get_rank() == 0:
            command = ["fabtrace", "ctl", state, "recorder"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            time.sleep(SETTLE_S)
        dist.barrier()
        began = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / STEPS

    step_seconds("on")
    orders = [("on", "off"), ("off", "on")] * (ROUNDS // 2)
    rounds = [{state: step_seconds(state) for state in order} for order in orders]
    low, median, high = statistics.quantiles(it["on"] / it["off"] for it in rounds)
    step_ms = 1e3 * statistics.median(it["off"] for it in rounds)
    if dist.get_rank() == 0:
        print(f"a step of {step_ms:.1f} ms takes {median:.3f} ({low:.3f}–{high:.3f}) times as long")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
