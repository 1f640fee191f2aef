"""Checks that training under real NCCL stays exact while rails are cut and restored, on one GPU.

    python3 tests/nccl/rails.py target/dist/lib/libnccl-net-fabtrace.so

Each rank is in a network namespace of its own, with two rails and a third NIC for NCCL's bootstrap.
One job has progress threads, and one beside it has none.
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from common import variables

RANKS = 2
NICS = ("net0", "net1", "boot")
START_S = 90
PROMPT_S = 10
# More than a step sends, so that trials and lifelines cannot account for it.
TRAFFIC = 32 << 20
# How the second host's rail is broken, and mended. With a wrong neighbour no sender is told.
FAULTS = {
    "down": ("ip link set {nic} down", "ip link set {nic} up"),
    "silent": (
        "ip neighbour replace {peer} dev {nic} lladdr 02:00:00:00:00:01",
        "ip neighbour delete {peer} dev {nic}",
    ),
}


def train():
    """Trains with DDP. A twin of the model works out every rank's gradient for itself."""
    import torch
    import torch.distributed as dist
    from torch import nn

    rank, gpu = int(os.environ["RANK"]), torch.device("cuda:0")
    store = f"file://{Path.cwd()}/store"
    dist.init_process_group("nccl", store, rank=rank, world_size=RANKS, device_id=gpu)
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Linear(1024, 2048), nn.Tanh(), nn.Linear(2048, 1024)).to(gpu)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(twin), bucket_cap_mb=4)
    optimizers = [torch.optim.SGD(it.parameters(), lr=0.1) for it in (model, twin)]
    steps, longest, enough = 0, 0.0, False
    while not enough:
        began = time.monotonic()
        batches = torch.randn(RANKS, 64, 1024, device=gpu)
        nn.functional.mse_loss(model(batches[rank]), batches[rank]).backward()
        for batch in batches:
            (nn.functional.mse_loss(twin(batch), batch) / RANKS).backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            assert ours.grad.any() and torch.equal(ours.grad, theirs.grad), steps
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        votes = torch.tensor([Path("enough").exists(), steps], device=gpu)
        dist.all_reduce(votes)
        enough, total = votes.tolist()
        assert total == RANKS * steps
        steps += 1
        # The first steps connect, and rebuild DDP's buckets.
        if steps > 3:
            longest = max(longest, time.monotonic() - began)
            Path(f"training.{rank}").touch()
    dist.destroy_process_group()
    Path(f"result.{rank}").write_text(f"{steps} steps were exact, the longest {longest:.2f} s")


class Job:
    """Two hosts with a rank on each. `stack` ends them."""

    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        folder.mkdir(parents=True)
        self.hosts, self.ranks = [], []
        self.hosts.append(self.hold("unshare", "--map-root-user", "--net"))
        self.hosts.append(self.hold(*self.entering(0), "unshare", "--net"))
        for subnet, nic in enumerate(NICS):
            self.run_on(0, f"ip link add {nic} type veth peer name {nic} netns {self.hosts[1].pid}")
            for host in range(RANKS):
                self.run_on(host, f"ip address add 10.0.{subnet}.{host + 1}/24 dev {nic}")
                self.run_on(host, f"ip link set {nic} up; ip link set lo up")

    def spawn(self, command, **options):
        process = self.stack.enter_context(subprocess.Popen(command, **options))
        self.stack.callback(process.kill)
        return process

    def hold(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.spawn([*command, "sh", "-c", "echo; exec cat"], **pipes)
        assert holder.stdout.readline(), "this user may not make namespaces"
        return holder

    def entering(self, host):
        return ["nsenter", f"--target={self.hosts[host].pid}", "-U", "-n", "--preserve-credentials"]

    def run_on(self, host, script):
        script = f"PATH=$PATH:/usr/sbin; {script}"
        subprocess.run([*self.entering(host), "sh", "-ec", script], check=True)

    def start(self, library, threads):
        for rank in range(RANKS):
            settings = {
                **variables(library, rank),
                **dict.fromkeys(("FI_TCP_IFACE", "FI_NET_IFACE"), "net0,net1"),
                "NCCL_SOCKET_IFNAME": "boot",
                "FABTRACE_FORCE_NUM_RAILS": "2",
                "FABTRACE_PROGRESS_THREADS": threads,
                "FABTRACE_DIR": "out",
                "FABTRACE_RUN_DIR": str(self.folder / "run"),
            }
            command = [*self.entering(rank), sys.executable, Path(__file__).resolve(), "--train"]
            with (self.folder / f"{rank}.log").open("w") as log:
                options = {"cwd": self.folder, "env": settings, "stdout": log, "stderr": log}
                self.ranks.append(self.spawn(command, **options))

    def logs(self):
        return [(self.folder / f"{rank}.log").read_text() for rank in range(RANKS)]

    def wait(self, what, seconds, is_over):
        began = time.monotonic()
        while not is_over():
            is_running = all(rank.poll() is None for rank in self.ranks)
            assert is_running and time.monotonic() - began < seconds, (what, self.logs())
            time.sleep(0.02)
        return time.monotonic() - began

    def await_both(self, rail, state, count):
        def times_said(log):
            lines = log.splitlines()
            return sum(f"rail {rail} to " in line and f" is {state}" in line for line in lines)

        what = f"rail {rail} {state}"
        return self.wait(what, PROMPT_S, lambda: set(map(times_said, self.logs())) == {count})

    def await_traffic(self, rail):
        def received():
            counters = Path(f"/proc/{self.hosts[0].pid}/net/dev").read_text()
            return int(counters.split(f"{NICS[rail]}:")[1].split()[0])

        before = received()
        self.wait(f"traffic on rail {rail}", PROMPT_S, lambda: received() - before > TRAFFIC)


def survive(library, folder, threads):
    with ExitStack() as stack:
        job = Job(stack, folder)
        job.start(library, threads)
        job.wait("training", START_S, lambda: len(list(folder.glob("training.*"))) == RANKS)
        losses, returns = Counter(), []
        for strike, mend in FAULTS.values():
            for rail in (0, 1):
                names = {"nic": NICS[rail], "peer": f"10.0.{rail}.1"}
                losses[rail] += 1
                job.run_on(1, strike.format(**names))
                job.await_both(rail, "lost", losses[rail])
                job.await_traffic(1 - rail)
                job.run_on(1, mend.format(**names))
                returns.append(job.await_both(rail, "back", losses[rail]))
                job.await_traffic(rail)
        (folder / "enough").touch()
        assert [rank.wait(2 * PROMPT_S) for rank in job.ranks] == [0] * RANKS, job.logs()
    result = (folder / "result.0").read_text()
    return (
        f"threads {threads}: {result}; {len(returns)} cut rails were back in {max(returns):.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", type=Path)
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and records")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        library, root = args.library.resolve(), (args.keep or Path(scratch)).resolve()
        jobs = [pool.submit(survive, library, root / mode, mode) for mode in ("off", "on")]
        for job in jobs:
            print(job.result())


if __name__ == "__main__":
    main()
