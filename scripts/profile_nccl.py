"""Shows where the CPU time of each variant of nccl_compare.c goes, from one run under perf.

    python3 scripts/profile_nccl.py FOLDER ./nccl_compare -p 2,4,6,8 -s 8 LIBNCCL 'NAME ...' ...
    python3 scripts/profile_nccl.py --functions 30 FOLDER

The first form records into FOLDER and reports, and the second reports again. A cell has the µs that
one rank's threads spend on one collective. They spin while they wait, so waiting shows as polling.
perf must be allowed to see the kernel.
"""

import argparse
import bisect
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PERIOD_US = 100
RANKS = 2
# By the start of their names. The floor's threads stand in for the proxy.
THREADS = {
    "launcher": "launcher",
    "NCCL Progress": "proxy",
    "floor": "proxy",
    "NCCL Sock": "extra",
    "fabtrace-rail": "extra",
}
COPY = re.compile("rep_movs|copy_user|_copy_(to|from)_iter")
# A sample in the kernel belongs to the first of these that is on its stack.
CALLS = {"tcp_sendmsg": "send", "tcp_recvmsg": "receive", "do_epoll_wait": "epoll_wait"}
LIBRARIES = {"plugin-": "fabtrace", "libfabric": "libfabric", "libnccl": "NCCL"}


@dataclass(frozen=True)
class Turn:
    start_us: float
    end_us: float
    test: str
    variant: str
    count: int


@dataclass(frozen=True)
class Sample:
    thread: str
    time_us: float
    library: str
    # The innermost function comes first.
    stack: list[str]

    def part(self) -> str:
        if self.thread == "other":
            return "all"
        if "kernel" not in self.library:
            return next((v for k, v in LIBRARIES.items() if k in self.library), "other libraries")
        call = next((v for k, v in CALLS.items() if k in self.stack), "other")
        is_copy = call in ("send", "receive") and COPY.match(self.stack[0])
        return f"kernel: {call}{', copying' if is_copy else ''}"


def record(folder: Path, compare: str, *arguments: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    data = str(folder / "perf.data")
    sampling = ["-e", "cpu-clock", "-c", f"{PERIOD_US}000", "-g", "-k", "CLOCK_MONOTONIC"]
    command = [compare, "-k", str(folder.resolve()), *arguments]
    subprocess.run(["perf", "record", "-qN", "-o", data, *sampling, "--", *command], check=True)
    with (folder / "samples").open("w") as samples:
        fields = ["-F", "comm,time,ip,sym,dso", "--no-inline"]
        subprocess.run(["perf", "script", "-i", data, *fields], stdout=samples, check=True)


def read_turns(folder: Path) -> Iterator[Turn]:
    for line in (folder / "turns").read_text().splitlines():
        start, end, collective, size, variant, count = line.split()
        yield Turn(float(start), float(end), f"{collective}, {size} B", variant, int(count))


def read_samples(folder: Path) -> Iterator[Sample]:
    for text in (folder / "samples").read_text().split("\n\n"):
        head, _, body = text.partition("\n")
        if frames := re.findall(r"^\s*\w+ (.*?) \(([/\[].*)\)$", body, re.MULTILINE):
            name, time = head.strip(": ").rsplit(maxsplit=1)
            thread = next((v for k, v in THREADS.items() if name.startswith(k)), "other")
            yield Sample(thread, float(time) * 1e6, frames[0][1], [it for it, _ in frames])


def report(folder: Path, functions: int) -> None:
    turns = list(read_turns(folder))
    counts: Counter[tuple[str, str]] = Counter()
    for turn in turns:
        counts[turn.test, turn.variant] += turn.count
    tests: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for sample in read_samples(folder):
        turn = turns[bisect.bisect(turns, sample.time_us, key=lambda it: it.start_us) - 1]
        if turn.start_us <= sample.time_us < turn.end_us:
            part = sample.part() + (f": {sample.stack[0]}" if functions else "")
            tests[turn.test][f"{sample.thread} | {part}"][turn.variant] += 1

    variants = sorted({turn.variant for turn in turns})
    for test, rows in tests.items():
        print(f"| {test} | Part |", *(f"{variant} |" for variant in variants))
        print("|---" * (len(variants) + 2) + "|")
        largest = sorted(rows, key=lambda row: -rows[row].total())[: functions or None]
        for row in sorted(largest):
            us = (rows[row][it] * PERIOD_US / RANKS / counts[test, it] for it in variants)
            print(f"| {row} |", *(f"{it:,.2f} |" for it in us))
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, default=0, help="show this many, and not parts")
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.command:
        record(args.folder, *args.command)
    report(args.folder, args.functions)


if __name__ == "__main__":
    main()
