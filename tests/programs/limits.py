"""Multiplies until the file `end` exists. Once `set` does, it sets a count as its argument says.

At the end it prints the count that threadpoolctl reads.
"""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

import numpy as np
from threadpoolctl import ThreadpoolController

MATRIX = np.ones((400, 400))
POOLS = ThreadpoolController().select(user_api="blas")
BLAS = POOLS.lib_controllers[0]


def work_until(name):
    while not os.path.exists(name):
        assert (MATRIX @ MATRIX)[0, 0] == 400


with contextlib.ExitStack() as stack:
    work_until("set")
    if sys.argv[1] == "nested":
        stack.enter_context(POOLS.limit(limits=2))
        stack.enter_context(POOLS.limit(limits=1))
    elif sys.argv[1] == "local":
        ctypes.CDLL(BLAS.filepath).openblas_set_num_threads_local(1)
    elif sys.argv[1] == "lifted":
        with POOLS.limit(limits=1):
            MATRIX @ MATRIX
    Path("was-set").touch()
    work_until("end")
    print(BLAS.num_threads)
