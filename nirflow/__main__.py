"""This module runs the command as a process of its own, which may be tuned in ways that a library's host may not."""

import atexit
import gc
import os
import sys

from nirflow import cli


def main() -> None:
    # The work is parallel already, and OpenBLAS's idle threads spin while the libraries load.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # the last collection would only free what the system is about to
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `>&-`; the next file to be opened would take its place
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    cli.main()


if __name__ == "__main__":
    main()
