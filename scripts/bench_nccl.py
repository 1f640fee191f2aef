"""Measures the tables of docs/reference/performance.md that need real NCCL, on one GPU.

    python3 scripts/bench_nccl.py LIBNCCL LIBRARY [TABLE ...]

It builds nccl_compare.c with nvcc, and runs it in several processes. A cell has the median of their
ratios, with the range in brackets. The host needs 16 CPUs.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
OURS = "NCCL_NET=fabtrace NCCL_NET_PLUGIN={library}"
SOCKET = "NCCL_NET=Socket NCCL_NET_PLUGIN=none"
THREADS = "NCCL_SOCKET_NTHREADS=3 NCCL_NSOCKS_PERTHREAD=1"
# What `fabtrace run` would set for tcp.
PROVIDER = {"FI_TCP_STAGING_SBUF_SIZE": "0", "FI_TCP_MAX_RX_SIZE": "256"}


@dataclass
class Table:
    """The first variant is the one that the others' times are divided by."""

    variants: dict[str, str]
    sizes: tuple[int, ...] = (8, 64, 4 * KIB, 64 * KIB, MIB, 8 * MIB, 64 * MIB)
    collectives: str = "all_reduce"
    rounds: int = 9


TABLES = {
    "transports": Table(
        {
            "fabtrace": OURS,
            "socket-threads": f"{SOCKET} {THREADS}",
            "floor-threads": "FLOOR=4",
            "fabtrace-alone": f"{OURS} FABTRACE_PROGRESS_THREADS=off",
            "socket": SOCKET,
            "floor": "FLOOR=1",
        }
    ),
    "collectives": Table(
        {"fabtrace": OURS, "socket-threads": f"{SOCKET} {THREADS}", "socket": SOCKET},
        sizes=(8, 4 * KIB, 64 * KIB, MIB, 8 * MIB, 64 * MIB),
        collectives="all_gather,reduce_scatter,all_to_all,send_recv",
        rounds=5,
    ),
    "sinks": Table(
        {
            "none": f"{OURS} FABTRACE_SINKS=none",
            "default": OURS,
            "none-again": f"{OURS} FABTRACE_SINKS=none",
        }
    ),
    "tracing": Table(
        {
            "none": f"{OURS} FABTRACE_SINKS=none",
            "three": f"{OURS} FABTRACE_SINKS=recorder,perfetto,prometheus",
        },
        sizes=(MIB, 8 * MIB, 64 * MIB),
        rounds=15,
    ),
    "profiler": Table(
        {"socket": SOCKET, "profiled": f"{SOCKET} NCCL_PROFILER_PLUGIN={{library}}"},
        sizes=(8, 64 * KIB, MIB, 8 * MIB),
        rounds=15,
    ),
}


@dataclass
class Cell:
    us: float
    ratio: float
    cpu_s_per_gb: float


Cells = dict[tuple[str, str], dict[int, list[Cell]]]


def measure(table: Table, compare: Path, nccl: Path, library: Path, cells: Cells) -> None:
    sizes = ",".join(map(str, table.sizes))
    options = ["-p", "2,4,6,8", "-r", str(table.rounds), "-s", sizes, "-c", table.collectives]
    variants = [f"{name} {words.format(library=library)}" for name, words in table.variants.items()]
    with tempfile.TemporaryDirectory() as folder:
        # A sink warns if it drops an event.
        variables = os.environ | PROVIDER | {"FABTRACE_DIR": folder, "NCCL_DEBUG": "WARN"}
        command = [str(compare), *options, str(nccl), *variants]
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True)
    for line in done.stdout.splitlines():
        match line.split():
            case [collective, size, "B", name, us, "us", ratio, _, "to", _, cpu, "s/GB"]:
                cell = Cell(float(us), float(ratio), float(cpu))
                cells[collective, name][int(size)].append(cell)
            case _ if done.returncode or "WARN" in line:
                print(line)
    done.check_returncode()


def show(table: Table, cells: Cells) -> None:
    """Prints Markdown. The CPU seconds are those of the largest size."""
    print("| |", *(f"{size} B |" for size in table.sizes), "CPU s/GB |")
    print("|---" * (len(table.sizes) + 2) + "|")
    for (collective, name), row in cells.items():
        words = []
        for runs in row.values():
            ratios = [run.ratio for run in runs]
            if name == next(iter(table.variants)):
                words.append(f"{statistics.median(run.us for run in runs):,.0f} µs")
            else:
                spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
                words.append(f"{statistics.median(ratios):.2f} ({spread})")
        cpu = statistics.median(run.cpu_s_per_gb for run in row[table.sizes[-1]])
        print(f"| {collective} {name} |", *(f"{word} |" for word in words), f"{cpu:.2f} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nccl", type=Path)
    parser.add_argument("library", type=Path)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--processes", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"there is no table {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        compare, source = Path(folder, "nccl_compare"), Path(__file__).with_name("nccl_compare.c")
        subprocess.run(["nvcc", "-O2", source, "-o", compare], check=True)
        for table in (TABLES[name] for name in args.tables or TABLES):
            cells: Cells = defaultdict(lambda: defaultdict(list))
            for _ in range(args.processes):
                measure(table, compare, args.nccl, args.library.resolve(), cells)
            show(table, cells)


if __name__ == "__main__":
    main()
