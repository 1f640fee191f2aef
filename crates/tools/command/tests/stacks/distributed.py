"""Stands in for torch.distributed, NCCL and a GPU, over the real plugin.

As in PyTorch, a collective is only enqueued. One thread runs them in order, and another answers the
Flight Recorder's pipe. A collective ends once all its ranks have begun it with the same size.
"""

import ctypes as c
import os
import pickle
import queue
import sys
import threading
import time
from pathlib import Path

P = c.c_void_p
COLL, KERNEL, KERNEL_STOP = 1 << 1, 1 << 6, 22
NET = ["name", "init", "devices", "properties", "listen", "connect", "accept", "register"]
NET += ["register_dmabuf", "deregister", "isend", "irecv", "iflush", "test"]
PROFILER = ["name", "init", "start", "stop", "state"]
BUFFER = 1 << 16


class Coll(c.Structure):
    _fields_ = [("seq", c.c_uint64), ("func", c.c_char_p), ("buffers", P * 2)]
    _fields_ += [("count", c.c_size_t), ("root", c.c_int), ("datatype", c.c_char_p)]
    _fields_ += [("channels", c.c_uint8), ("algorithm", c.c_char_p)]
    _fields_ += [("protocol", c.c_char_p), ("group", P)]


class Body(c.Union):
    _fields_ = [("coll", Coll), ("kernel", c.c_uint64 * 2)]


class Descriptor(c.Structure):
    _fields_ = [("kind", c.c_uint64), ("parent", P), ("rank", c.c_int), ("body", Body)]


class Table:
    def __init__(self, library, symbol, names):
        self.entries = dict(zip(names, (P * len(names)).in_dll(library, symbol), strict=True))

    def __call__(self, name, *arguments):
        if c.CFUNCTYPE(c.c_int)(self.entries[name])(*arguments):
            threading.Event().wait()  # A kernel does not learn that its transfer has failed.

    def make(self, name, *arguments):
        made = P()
        self(name, *arguments, c.byref(made))
        return made


def until(condition):
    while not (found := condition()):
        time.sleep(0.001)
    return found


def init_process_group(rank, board):
    global RANK, BOARD, profiler, net
    RANK, BOARD = rank, Path(board)
    if "TORCH_NCCL_DEBUG_INFO_PIPE_FILE" in os.environ:
        pipe = f"{os.environ['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{rank}.pipe"
        os.mkfifo(pipe)
        threading.Thread(target=dump_on_demand, args=[os.open(pipe, os.O_RDWR)]).start()
    library = c.CDLL(os.environ["NCCL_PROFILER_PLUGIN"])
    profiler = Table(library, "ncclProfiler_v5", PROFILER)
    net = Table(library, "ncclNetPlugin_v6", NET) if "NCCL_NET" in os.environ else None
    if net:
        net("init", None)
    threading.Thread(target=run_kernels).start()


class Group:
    def __init__(self, number, description, ranks):
        self.number, self.description, self.seq = number, description, 0
        self.size, self.rank, self.context = len(ranks), ranks.index(RANK), P()
        identity = c.c_uint64(number), c.byref(mask), None, 1, self.size, self.rank
        profiler("init", c.byref(self.context), *identity, None)
        if net:
            self.connect_ring()

    def connect_ring(self):
        handle = c.create_string_buffer(128)
        listener = net.make("listen", 0, handle)
        (BOARD / f"new-{RANK}").write_bytes(handle.raw)
        (BOARD / f"new-{RANK}").rename(BOARD / f"handle-{self.number}-{self.rank}")
        theirs = BOARD / f"handle-{self.number}-{(self.rank + 1) % self.size}"
        until(theirs.exists)
        handle.raw, self.ends = theirs.read_bytes(), [None, None]
        while not all(self.ends):
            self.ends[0] = self.ends[0] or net.make("connect", 0, handle)
            self.ends[1] = self.ends[1] or net.make("accept", listener)
        self.buffers = [c.create_string_buffer(BUFFER) for _ in self.ends]
        pairs = zip(self.ends, self.buffers, strict=True)
        self.regions = [net.make("register", *pair, BUFFER, 1) for pair in pairs]

    def pass_round(self):
        lists = P(c.addressof(self.buffers[1])), c.c_int(BUFFER), c.c_int(0), self.regions[1]
        receive = until(lambda: net.make("irecv", self.ends[1], 1, *map(c.byref, lists)))
        message = self.ends[0], self.buffers[0], 64, 0, self.regions[0]
        for request in until(lambda: net.make("isend", *message)), receive:
            done = c.c_int()
            until(lambda r=request, d=done: net("test", r, c.byref(d), None) or d.value)

    def start(self, kind, parent, body):
        handle, descriptor = P(), Descriptor(kind, parent, self.rank, body)
        profiler("start", self.context, c.byref(handle), c.byref(descriptor))
        return handle


def all_reduce(count, group):
    frames, frame = [], sys._getframe()
    while frame:
        key, frame = (frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno), frame.f_back
        fields = dict(zip(("name", "filename", "line"), key, strict=True))
        frames.append(known_frames.setdefault(key, fields))
    entry = {"process_group": (str(group.number), group.description), "frames": frames}
    entry |= {"profiling_name": "nccl:all_reduce", "time_created_ns": time.time_ns()}
    entries.append(entry | {"input_sizes": [[count]], "input_dtypes": ["Float"]})
    coll = Coll(group.seq, b"AllReduce", count=count, datatype=b"ncclFloat32", channels=1)
    coll.algorithm, coll.protocol = b"RING", b"SIMPLE"
    handle = group.start(COLL, None, Body(coll=coll))
    profiler("stop", handle)
    stream.put((group, f"{group.number}-{group.seq}-{count}", handle))
    group.seq += 1


def synchronize():
    stream.join()


def run_kernels():
    while True:
        group, name, parent = stream.get()
        kernel = group.start(KERNEL, parent, Body(kernel=(0, time.time_ns())))
        with open(BOARD / name, "a") as arrivals:
            arrivals.write(".")
        if net:
            group.pass_round()
        until(lambda path=BOARD / name, size=group.size: path.stat().st_size == size)
        profiler("state", kernel, KERNEL_STOP, c.byref(c.c_uint64(time.time_ns())))
        profiler("stop", kernel)
        stream.task_done()


def dump_on_demand(pipe):
    while os.read(pipe, 128):
        path = Path(f"{os.environ['TORCH_NCCL_DEBUG_INFO_TEMP_FILE']}{RANK}")
        path.write_bytes(pickle.dumps({"version": "2.10", "entries": entries}))


mask, stream, entries, known_frames = c.c_int(), queue.Queue(), [], {}
