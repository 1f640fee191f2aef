"""Runs examples/slurm.sbatch, agents and a watch under a real Slurm with two nodes.

    python3 tests/clusters/slurm.py target/dist

It needs root. Everything runs in namespaces of its own, and ends with this script. The job runs as
`nobody`.
"""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

from rig import REPOSITORY, apart, install, sh, start, until

NODES = ["gpu01", "gpu02"]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation={work}/state
SlurmdSpoolDir={work}/spool-%n
SlurmctldPidFile={work}/slurmctld.pid
SlurmdPidFile={work}/%n.pid
AuthInfo=socket={work}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
NodeName=gpu[01-02] CPUs=8 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""
AS_USER = "setpriv --reuid=nobody --regid=nogroup --clear-groups"


def boot():
    """Returns the words that start a command on each node."""
    work = Path.cwd()
    Path("slurm.conf").write_text(CONFIGURATION.format(work=work))
    Path("gres.conf").write_text(f"Name=gpu File={work}/card[0-7]\n")
    hosts = "".join(f"10.0.0.{at} {name}\n" for at, name in enumerate(["head", *NODES], 1))
    Path("hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
    Path("munge.key").write_bytes(os.urandom(128))
    sh("chmod 600 munge.key; mkdir state; for n in $(seq 0 7); do touch card$n; done")
    sh("mount --bind hosts /etc/hosts; hostname head; ip link set lo up")
    sh("ip link add switch up type bridge; ip address add 10.0.0.1/24 dev switch")
    files = " ".join(f"--{it}-file={work}/munge.{it}" for it in ("key", "pid", "seed"))
    start(f"munged --foreground --force --socket={work}/munge.socket {files}", "munged.log")
    until("munged", Path("munge.socket").exists)
    start("slurmctld -D", "slurmctld.log")
    entries = {}
    for at, node in enumerate(NODES, 2):
        script = f"hostname {node}; mount -t tmpfs tmpfs /dev/shm; echo up; exec sleep 900"
        holder = start(f"unshare --net --uts --mount --ipc sh -c '{script}'", f"{node}.up")
        until(node, Path(f"{node}.up").read_text)
        on = entries[node] = f"nsenter --target={holder.pid} --net --uts --mount --ipc --wd=."
        sh(f"ip link add {node} up master switch type veth peer name eth0 netns {holder.pid}")
        sh(f"{on} ip address add 10.0.0.{at}/24 dev eth0; mkdir spool-{node}")
        sh(f"{on} ip link set eth0 up; {on} ip link set lo up")
        start(f"{on} slurmd -D -N {node}", f"{node}.log")
    until("the nodes", lambda: "2 idle" in sh("sinfo --noheader --format='%D %T'", check=False))
    return entries


def submit(flags=""):
    Path("hang").unlink(missing_ok=True)
    job = sh(f"{AS_USER} sbatch --parsable slurm.sbatch {flags}").strip()
    until("the job to work", Path(f"board-{job}/warm").exists)
    return job


def diagnose(flags):
    return json.loads(sh(f"fabtrace diagnose --json {flags}", check=False))


def assert_names_the_loader(report):
    finding = report["findings"][0]
    culprit = finding["culprit"]
    assert (finding["kind"], culprit["rank"], culprit["host"]) == ("never_posted", 3, "gpu02"), (
        report
    )
    assert culprit["stack"][0]["function"] == "next_batch", report


def logged(event):
    lines = map(json.loads, Path("watch.log").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def hang_and_cancel(job):
    ask = f"--slurm {job} --token-file token"
    assert diagnose(ask)["verdict"] == "healthy"
    assert f"on 2 hosts, job {job}" in sh(f"fabtrace top {ask}")
    assert len(list(Path("fabtrace").glob("*.target.json"))) == 4
    Path("hang").touch()
    began = time.monotonic()
    raised = until("a finding", lambda: [it for it in logged("raised") if it["job_id"] == job], 15)
    print(f"job {job}: the hang was a finding after {time.monotonic() - began:.1f} s")
    assert [(it["kind"], it["rank"], it["node"]) for it in raised] == [("never_posted", 3, "gpu02")]
    assert_names_the_loader(diagnose(ask))
    on_each = f"{AS_USER} srun --jobid {job} --overlap -N 2 --ntasks-per-node 1"
    sh(f"{on_each} fabtrace snapshot $PWD/snapshot-{job}")
    assert_names_the_loader(diagnose(f"snapshot-{job}"))
    assert sh(f"{on_each} fabtrace ctl").count(f"job {job}, rank") == 4
    cancel(job)
    output = Path(f"slurm-{job}.out").read_text()
    assert re.findall(r"^Rank (\d) .*never posted", output, re.M) == ["3"], output
    assert output.count("Record: ") == 1, output
    assert "next_batch" in Path(f"fabtrace/{job}/report.html").read_text()


def cancel(job):
    sh(f"scancel {job}")
    until("the job to end", lambda: not sh("squeue --noheader"))


def check(entries):
    start("fabtrace watch --agents 'gpu[01-02]' --token-file token --grace 5s", "watch.log")
    serve = "--listen 0.0.0.0:9470 --token-file token"
    hang_and_cancel(submit(f"--agent {serve}"))

    for node, on in entries.items():
        # The nodes share their processes here, so each agent is told its own folder.
        folder = "FABTRACE_RUN_DIR=/dev/shm/fabtrace-65534"
        start(f"{on} env {folder} fabtrace agent {serve}", f"agent-{node}.log")
    job = submit()
    hang_and_cancel(job)
    assert_names_the_loader(diagnose(f"--slurm {job} --token-file token"))

    job = submit()
    time.sleep(3)
    cancel(job)
    time.sleep(15)
    # scancel signals `run` and the ranks at once, so a record is of just before or after its end.
    output = Path(f"slurm-{job}.out").read_text()
    assert len(re.findall(r"^(Healthy|Ended while healthy): ", output, re.M)) == 1, output
    assert len(logged("raised")) == 2, logged("raised")
    assert "cannot find the hosts of Slurm job 99" in sh("fabtrace diagnose --slurm 99", False)


def main():
    dist = Path(sys.argv[1]).resolve()
    with apart():
        install(dist)
        shutil.copy(REPOSITORY / "examples/slurm.sbatch", ".")
        sh("install -d -m 1777 fabtrace")
        os.environ.update(
            SLURM_CONF=f"{Path.cwd()}/slurm.conf", FABTRACE_SINKS="recorder,prometheus"
        )
        os.environ.update(FI_TCP_IFACE="eth0", FI_NET_IFACE="eth0")
        check(boot())
    print("passed")


if __name__ == "__main__":
    main()
