"""Checks and times an all-reduce.

    fabtrace run --sinks recorder,perfetto -- torchrun --nproc-per-node 4 examples/all_reduce.py

With fewer GPUs than ranks it still runs, with all traffic on loopback. The ranks then take turns
on a GPU, so the times say nothing about the network.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist


def join_job() -> torch.device:
    """Joins the job that torchrun started, and returns this rank's GPU."""
    gpus = torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
        for interface in ("NCCL_SOCKET_IFNAME", "FI_TCP_IFACE", "FI_NET_IFACE"):
            os.environ.setdefault(interface, "lo")
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    return gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, nargs="+", default=[8, 64 << 10, 16 << 20])
    parser.add_argument("--iterations", type=int, default=5)
    args = parser.parse_args()

    gpu = join_job()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for size in args.bytes:
        pattern = torch.arange(max(size // 4, 1), dtype=torch.int32, device=gpu) % 251
        times = []
        for _ in range(args.iterations):
            values = pattern + rank
            torch.cuda.synchronize()
            start = time.perf_counter()
            dist.all_reduce(values)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
            if not torch.equal(values, pattern * ranks + sum(range(ranks))):
                raise SystemExit(f"rank {rank}: wrong sum of {size} bytes")
        if rank == 0:
            print(f"{size:>12} bytes on {ranks} ranks: exact, {min(times) * 1e3:.3f} ms at best")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
