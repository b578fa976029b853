"""This module names running processes, so that another can tell when one has died."""

import functools
import hashlib
import os
import socket
from contextlib import suppress

import psutil


def me() -> str:
    return _name(os.getpid())


def is_alive(owner: str) -> bool | None:
    """Tell whether a process runs, or return None if it is on another machine or in another container."""
    machine, _, pid = owner.rpartition("-")[0].partition("-")
    if machine != _machine() or not pid.isdigit():
        return None
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE and _describe(int(pid)) == owner
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def _describe(pid: int) -> str:
    # The start time tells a process from a later one with its number. It is counted from boot,
    # because setting the clock would shift it otherwise.
    if os.path.exists("/proc/self/stat"):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                started = int(file.read().rpartition(b")")[2].split()[19])
        except (FileNotFoundError, ProcessLookupError):
            raise psutil.NoSuchProcess(pid) from None
    else:
        started = int(psutil.Process(pid).create_time())
    return f"{_machine()}-{pid}-{started}"


_name = functools.cache(_describe)


@functools.cache
def _machine() -> str:
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
        with open("/etc/machine-id") as file:
            parts.append(file.read())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
