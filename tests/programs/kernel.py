"""Like a notebook's kernel: it computes with OpenBLAS, and another thread answers heartbeats.

It writes its PID and its port to the file that its argument names. With a second argument it is a
server instead, which computes once for each request, until its client leaves.
"""

import ctypes
import os
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

SIZE = 160


def compute() -> None:
    multiply(b"N", b"N", size, size, size, one, given, size, given, size, one, product, size)


def answer(work: Callable[[], None]) -> None:
    connection, _ = listener.accept()
    while connection.recv(1):
        work()
        connection.send(b"!")


listener = socket.create_server(("127.0.0.1", 0))
multiply = ctypes.CDLL("libopenblas.so.0").dgemm_
size, one = ctypes.byref(ctypes.c_int(SIZE)), ctypes.byref(ctypes.c_double(1))
given, product = ((ctypes.c_double * (SIZE * SIZE))() for _ in range(2))
Path(sys.argv[1]).write_text(f"{os.getpid()} {listener.getsockname()[1]}")
if len(sys.argv) > 2:
    answer(compute)
    sys.exit()
threading.Thread(target=answer, args=[lambda: None], daemon=True).start()
while True:
    compute()
