"""What the checks under Slurm and Kubernetes share."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
HERE = Path(__file__).resolve().parent


@contextlib.contextmanager
def apart():
    """Runs this script again in namespaces of its own, so that all it starts ends with it."""
    if os.getpid() != 1:
        spaces = ["--net", "--uts", "--ipc", "--pid", "--kill-child", "--mount-proc"]
        os.execvp("unshare", ["unshare", *spaces, sys.executable, *sys.argv])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        os.chmod(work, 0o1777)
        os.chdir(work)
        sh("mount -t tmpfs tmpfs /dev/shm")
        try:
            yield
        except Exception:
            for log in sorted([*Path().glob("*.log"), *Path().glob("*.out")]):
                print(f"--- {log}\n{log.read_text()[-2500:]}")
            raise


def sh(script, check=True):
    done = subprocess.run(script, shell=True, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 or not check, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def start(script, log):
    with open(log, "w") as out:
        return subprocess.Popen(f"exec {script}", shell=True, stdout=out, stderr=out)


def until(what, attempt, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := attempt()):
        assert time.monotonic() < deadline, f"waited for {what}"
        time.sleep(0.2)
    return found


def install(dist):
    """Puts all that the job needs where its user can read it."""
    shutil.copytree(dist, "dist")
    package = Path("site-packages/torch/distributed")
    package.mkdir(parents=True)
    stand_in = REPOSITORY / "crates/tools/command/tests/stacks/distributed.py"
    shutil.copy(stand_in, package / "__init__.py")
    torchrun = Path("dist/bin/torchrun")
    torchrun.write_text("#!/usr/bin/python3\n" + (HERE / "torchrun.py").read_text())
    torchrun.chmod(0o755)
    Path("token").write_text(os.urandom(16).hex())
    work = Path.cwd()
    os.environ.update(
        PATH=f"{work}/dist/bin:{os.environ['PATH']}:/usr/sbin",
        PYTHONPATH=f"{work}/site-packages",
        FABTRACE_KERNEL_EVENTS="on",
    )
