"""Starts the Jupyter kernel of the name that is given, runs each further argument in it as a cell,
and prints what the cells print. Then it runs each line of its input, and prints "done" after it."""

import sys

from jupyter_client.manager import start_new_kernel


def run(cell):
    reply = client.execute_interactive(cell, timeout=120, allow_stdin=False)
    assert reply["content"]["status"] == "ok", cell


manager, client = start_new_kernel(kernel_name=sys.argv[1])
try:
    for cell in sys.argv[2:]:
        run(cell)
    for line in sys.stdin:
        run(line)
        print("done", flush=True)
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
