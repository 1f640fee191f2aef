"""Builds the library and the command, and puts them in the wheel.

They are installed as PREFIX/bin/fabtrace and in PREFIX/lib/fabtrace, where the command looks.

`make wheel` builds them for an old glibc, and names their folder in WHEEL_BINARIES. When pip builds
from source, the wheel is for this machine alone, so `make build` will do.
"""

import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMMAND = "bin/fabtrace"
LIBRARY = "lib/libnccl-net-fabtrace.so"
# The other files, and their folders under the environment's prefix.
DATA = {
    "sinks/core/include/*.h": "include",
    "dashboards/*": "share/fabtrace/dashboards",
}
# What every glibc system has. libfabric, LTTng and CUDA are loaded only when they are used.
EVERYWHERE = re.compile(r"(ld-linux[\w-]*|lib(c|dl|gcc_s|m|pthread|rt|util))\.so\.\d+")
ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


def oldest_glibc(binary: Path) -> int:
    """The minor version of the oldest glibc that runs `binary`, which must need nothing else."""
    dynamic = subprocess.check_output(["readelf", "--dynamic", "--version-info", binary], text=True)
    for needed in re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic):
        if not EVERYWHERE.fullmatch(needed):
            raise RuntimeError(f"{binary} links {needed}, so the wheel would not be portable")
    return max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", dynamic))


def processor(binary: Path) -> str:
    """The processor that `binary` is for, as a wheel's tag names it."""
    with binary.open("rb") as file:
        machine = int.from_bytes(file.read(20)[18:], "little")
    return ELF_MACHINES.get(machine, platform.machine())


class NativeBuild(BuildHookInterface):  # type: ignore[type-arg]
    """The hook that pyproject.toml names."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Adds the files, and tags the wheel for the systems that can run them."""
        built = os.environ.get("WHEEL_BINARIES")
        if not built:
            # pip hides our output, so nothing could be announced before it was installed.
            make = ["make", "build", "SETUP=scripts/setup --check"]
            subprocess.run(make, cwd=self.root, check=True)
            built = "target/dist"
        command, library = (Path(self.root, built, name) for name in (COMMAND, LIBRARY))
        glibc = max(oldest_glibc(command), oldest_glibc(library))
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_{glibc}_{processor(library)}"
        build_data["shared_scripts"][str(command)] = "fabtrace"
        build_data["shared_data"][str(library)] = f"lib/fabtrace/{library.name}"
        for pattern, folder in DATA.items():
            for file in Path(self.root).glob(pattern):
                build_data["shared_data"][str(file)] = f"{folder}/{file.name}"
