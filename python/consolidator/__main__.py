"""`python -m consolidator install-kernel`. Any other arguments go to the program."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from . import _program


def install_kernel(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m consolidator install-kernel",
        description="Adds a Jupyter kernel that runs this Python under `consolidator fit`.",
    )
    parser.add_argument("--name", default="python3-fitted", help="(default: %(default)s)")
    parser.add_argument("--display-name", default="Python 3 (fitted)", help="what Jupyter calls it")
    parser.add_argument("--prefix", help="install under this folder, and not for this user")
    options = parser.parse_args(arguments)
    try:
        from ipykernel.kernelspec import install

        program = _program.path()
        folder = install(
            user=not options.prefix,
            prefix=options.prefix,
            kernel_name=options.name,
            display_name=options.display_name,
        )
    except ImportError:
        sys.exit(f"{sys.executable} has no ipykernel; install that first")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot install the kernel: {error}")
    file = Path(folder) / "kernel.json"
    kernel = json.loads(file.read_text())
    kernel["argv"] = [program, "fit", "--", *kernel["argv"]]
    file.write_text(json.dumps(kernel, indent=1))
    print(f"Choose {options.display_name!r} in Jupyter. The kernel is in {folder}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["install-kernel"]:
        install_kernel(sys.argv[2:])
    else:
        os.execv(_program.path(), ["consolidator", *sys.argv[1:]])
