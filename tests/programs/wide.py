"""Keeps two threads busy, and is in one more way what its argument says."""

import ctypes
import hashlib
import mmap
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

PTRACE_SEIZE = 0x4206
BLOCK = bytes(16 << 20)


def work() -> None:
    # The hash runs without the interpreter's lock.
    while True:
        hashlib.sha256(BLOCK).digest()


def start(task: Callable[[], None]) -> None:
    threading.Thread(target=task, daemon=True).start()


def real_time() -> None:
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    time.sleep(600)


def serve() -> None:
    connection, _ = listener.accept()
    while connection.recv(1):
        connection.send(b"!")


def ask() -> None:
    client = socket.create_connection(listener.getsockname())
    while client.send(b"?") and client.recv(1):
        time.sleep(0.05)


kind = sys.argv[1]
listener = socket.create_server(("127.0.0.1", 0)) if kind in ("listens", "serves") else None
if kind == "real-time":
    start(real_time)
elif kind == "audio":
    pool = os.memfd_create("pulseaudio")
elif kind == "display":
    display = socket.socket(socket.AF_UNIX)
    display.bind("wayland-9")
    display.listen()
elif kind == "traced" and (child := os.fork()):
    ctypes.CDLL(None).ptrace(PTRACE_SEIZE, child, 0, 0)
    os.wait()
elif kind == "serves":
    if os.fork() == 0:
        ask()
    start(serve)
elif kind == "shares":
    # Two siblings with one thread each, and memory in common.
    memory = mmap.mmap(-1, 4096)
    for _ in range(2):
        if os.fork() == 0:
            work()
    os.wait()
Path(kind).write_text(str(os.getpid()))
start(work)
if kind == "forks":
    while not Path("fork").exists():
        hashlib.sha256(BLOCK).digest()
    child = os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
    Path("child").write_text(str(child))
work()
