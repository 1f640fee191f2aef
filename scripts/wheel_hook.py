"""Builds the library and the command, and puts them in the wheel.

They are installed as PREFIX/bin/fabtrace and in PREFIX/lib/fabtrace, where the command looks.
"""

import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMMAND = "target/dist/bin/fabtrace"
LIBRARY = "target/dist/lib/libnccl-net-fabtrace.so"
# The other files, and their folders under the environment's prefix.
DATA = {
    LIBRARY: "lib/fabtrace",
    "sinks/core/include/*.h": "include",
    "dashboards/*": "share/fabtrace/dashboards",
}
# What every glibc system has. libfabric, LTTng and CUDA are loaded only when they are used.
EVERYWHERE = re.compile(r"(ld-linux[\w-]*|lib(c|dl|gcc_s|m|pthread|rt|util))\.so\.\d+")


def oldest_glibc(binary: Path) -> int:
    """The minor version of the oldest glibc that runs `binary`, which must need nothing else."""
    dynamic = subprocess.check_output(["readelf", "--dynamic", "--version-info", binary], text=True)
    for needed in re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic):
        if not EVERYWHERE.fullmatch(needed):
            raise RuntimeError(f"{binary} links {needed}, so the wheel would not be portable")
    return max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", dynamic))


class NativeBuild(BuildHookInterface):  # type: ignore[type-arg]
    """The hook that pyproject.toml names."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Runs `make build`, and tags the wheel for the systems that can run the result."""
        # pip hides our output, so nothing could be announced before it was installed.
        subprocess.run(["make", "build", "SETUP=scripts/setup --check"], cwd=self.root, check=True)
        glibc = max(oldest_glibc(Path(self.root, name)) for name in (COMMAND, LIBRARY))
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_{glibc}_{platform.machine()}"
        build_data["shared_scripts"][COMMAND] = "fabtrace"
        for pattern, folder in DATA.items():
            for file in Path(self.root).glob(pattern):
                build_data["shared_data"][str(file)] = f"{folder}/{file.name}"
