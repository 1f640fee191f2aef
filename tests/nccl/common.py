"""What the ranks of the tests under real NCCL have in common."""

import ctypes
import os


def variables(library, rank):
    """Has a rank use `library` on loopback, and take itself for a host of its own."""
    return {
        **os.environ,
        # NCCL 2.27 takes a plugin's name, and not its path.
        **dict.fromkeys(("NCCL_NET_PLUGIN", "NCCL_PROFILER_PLUGIN"), library.name),
        "LD_LIBRARY_PATH": f"{library.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}",
        **dict.fromkeys(("NCCL_SOCKET_IFNAME", "FI_TCP_IFACE", "FI_NET_IFACE"), "lo"),
        "NCCL_NET": "fabtrace",
        "NCCL_DEBUG": "WARN",
        "NCCL_HOSTID": f"host{rank}",
        "RANK": str(rank),
    }


def loaded_release():
    """The release of NCCL that this process has, such as 23007."""
    number = ctypes.c_int()
    assert ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(number)) == 0
    return number.value
