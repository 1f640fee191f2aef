"""Measures what a watched agent takes of its host, and whether it delays ranks.

    python3 tests/clusters/agent_cost.py target/dist

It needs root, and takes about five minutes.
"""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

from rig import apart, install, sh, start

SECONDS = 120
ROUNDS = 10
# Like the agent of a Kubernetes node, the second cannot reach the ranks' areas.
AGENTS = {"areas": "", "copies": "unshare --ipc setpriv --bounding-set=-sys_admin"}


def cpu_seconds(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(it.read_text().split()[0]) for it in threads) / 1e9


def start_watched(port, wrapper=""):
    agent = start(f"{wrapper} fabtrace agent --listen 127.0.0.1:{port}", f"agent-{port}.log")
    start(f"fabtrace watch --agents 127.0.0.1:{port} --listen 127.0.0.1:0", f"watch-{port}.log")
    return agent


def measure_agents():
    demo = start(
        "fabtrace demo --ranks 8 --duration 1h --pause 20ms --sizes 4K,64K,256K", "demo.log"
    )
    time.sleep(30)  # The rings fill.
    agents = [start_watched(port, it) for port, it in enumerate(AGENTS.values(), 9001)]
    time.sleep(SECONDS + 5)
    for name, agent in zip(AGENTS, agents, strict=True):
        status = Path(f"/proc/{agent.pid}/status").read_text()
        peak = int(status.split("VmHWM:")[1].split()[0]) / 1024
        share = cpu_seconds(agent.pid) / (SECONDS + 5)
        print(f"reading {name}: {share:.2%} of a core, {peak:.0f} MiB at most")
        agent.terminate()
    demo.terminate()


def measure_ranks():
    agent = start_watched(9003)

    def iterations(state):
        agent.send_signal(state)
        said = sh("fabtrace demo --ranks 2 --duration 6s --sizes 64K --pause 1ms --json")
        return json.loads(said)["iterations"]

    ratios = sorted(iterations(signal.SIGCONT) / iterations(signal.SIGSTOP) for _ in range(ROUNDS))
    spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
    print(f"steps with the agent over steps without: {statistics.median(ratios):.3f} ({spread})")


if __name__ == "__main__":
    dist = Path(sys.argv[1]).resolve()
    with apart():
        install(dist)
        sh("ip link set lo up")
        os.environ["FABTRACE_SINKS"] = "recorder"
        measure_agents()
        measure_ranks()
