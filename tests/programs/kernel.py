"""Like a notebook's kernel: it computes with OpenBLAS, and another thread answers heartbeats.

It writes its PID and its port to the file that its argument names.
"""

import ctypes
import os
import socket
import sys
import threading
from pathlib import Path

SIZE = 160


def answer() -> None:
    connection, _ = listener.accept()
    while connection.recv(1):
        connection.send(b"!")


listener = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=answer, daemon=True).start()
multiply = ctypes.CDLL("libopenblas.so.0").dgemm_
size, one = ctypes.byref(ctypes.c_int(SIZE)), ctypes.byref(ctypes.c_double(1))
given, product = ((ctypes.c_double * (SIZE * SIZE))() for _ in range(2))
Path(sys.argv[1]).write_text(f"{os.getpid()} {listener.getsockname()[1]}")
while True:
    multiply(b"N", b"N", size, size, size, one, given, size, given, size, one, product, size)
