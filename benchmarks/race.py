"""Times contestants against each other: a warm-up, then alternating runs, and the median of each."""

import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil


@dataclass
class Contestant:
    name: str
    run: Callable[[str], object]
    """Given the target."""
    times: list[float] = field(default_factory=list)
    size: int = 0
    note: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def race(contestants: list[Contestant], target: Path, repeats: int, tidy: Callable[[], object] = lambda: None) -> None:
    """Outputs are deleted only at the end: a file system that is still freeing them would slow the next run."""
    scratch = target.parent / "outputs"
    shutil.rmtree(scratch, ignore_errors=True)
    for turn in range(repeats + 1):
        for position, contestant in enumerate(contestants):
            output = scratch / f"{turn}-{position}" / target.name
            output.parent.mkdir(parents=True)
            os.sync()
            started = time.perf_counter()
            contestant.run(str(output))
            contestant.times += [time.perf_counter() - started] if turn else []
            contestant.size = size_of(output.parent)
            _uncache(output.parent)
            tidy()
    shutil.rmtree(scratch)


def size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else sum(p.stat().st_size for p in path.rglob("*") if p.is_file())


def _uncache(folder: Path) -> None:
    """Give the page cache back, so that no contestant pays for memory that was never touched."""
    for path in folder.rglob("*") if hasattr(os, "posix_fadvise") else ():
        if path.is_file() and path.stat().st_size > 2**16:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def process(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def peak_memory(*command: object) -> int:
    """The most that a command and its children held at once, sampled every 5 ms."""
    peak = 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as running:
        while running.poll() is None:
            with suppress(psutil.Error):
                family = [running, *running.children(recursive=True)]
                # Between fork and exec a child would count its parent's pages again.
                own = [p for p in family if p is running or p.cmdline() != running.cmdline()]
                peak = max(peak, sum(p.memory_info().rss for p in own if "uvicorn" not in p.cmdline()))
            time.sleep(0.005)
    if running.returncode:
        raise subprocess.CalledProcessError(running.returncode, command)
    return peak
