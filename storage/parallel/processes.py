"""This module runs helper processes, for work that may crash or that Python's global lock would serialise.

They are started afresh, so they work from any thread, under any main module, and in daemons. The pickles
here pass between our own processes; none comes from a file.
"""

import atexit
import os
import pickle
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, cast

from nirflow.storage.errors import NirflowError, StorageError
from nirflow.storage.limits import MIB

HELPER_BYTES = 48 * MIB
"""One helper takes this much memory."""

Answer = Callable[[Any], Any]


class Died(Exception):
    """The call ended its helper. The argument is its exit status."""


def call(function: str, *arguments: Any, answer: Answer | None = None, retry: bool = True) -> Any:
    """Call "module:name" in a helper. `answer` replies to what that asks through `ask_caller`."""
    if _pipes:  # this is a helper already
        return _answered(answer, lambda: pkgutil.resolve_name(function)(*arguments))
    while True:
        helper = _pool.take()
        fresh, healthy = not helper.used, False
        try:
            outcome, value = helper.ask((function, arguments), answer)
            healthy = outcome != "died"
        finally:
            status = 0 if healthy else helper.stop()
            _pool.give_back(helper if healthy else None)
        if outcome == "result":
            return value
        if outcome == "error":
            raise value
        if fresh or not retry:
            raise Died(status)
        _stop_idle()  # an earlier call may be to blame, so this one gets a fresh helper


def anticipate(module: str) -> None:
    """Start a helper and have it import a module, while this process loads its own."""
    with _pool.changed:
        if not (_pool.idle or _pool.busy):
            _pool.idle.append(_Helper(module))


def allow(helpers: int) -> None:
    """Set how many helpers may be alive at once."""
    _pool.resize(helpers)


def ask_caller(question: Any) -> Any:
    if _answers:
        return _answers[-1](question)
    _send(_pipes[1], ("question", question))
    return pickle.load(_pipes[0])


def serve() -> None:
    """Answer calls, as a helper's main function. It ends when its caller does, even in the middle of a call."""
    _pipes.extend([sys.stdin.buffer, os.fdopen(os.dup(1), "wb")])
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    _send(_pipes[1], ("ready", None))
    while request := _receive(_pipes[0]):
        try:
            reply = "result", pkgutil.resolve_name(request[0])(*request[1])
        except Exception as error:
            ours = isinstance(error, NirflowError)
            reply = "error", error if ours else NirflowError(f"unexpected {type(error).__name__}: {error}")
        _send(_pipes[1], reply)
        del request, reply


def _follow(caller: int) -> None:
    while os.getppid() == caller:
        threading.Event().wait(0.1)
    os._exit(1)


def _answered(answer: Answer | None, work: Callable[[], Any]) -> Any:
    _answers.append(answer or (lambda _: None))
    try:
        return work()
    finally:
        _answers.pop()


def _send(pipe: IO[bytes], message: object) -> None:
    with suppress(BrokenPipeError):  # the missing reply will tell
        pickle.dump(message, pipe, protocol=5)
        pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    try:
        return pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        return None


class _Helper:
    def __init__(self, module: str = __name__) -> None:
        # Our own import path, and not the working folder, which may hold anybody's files.
        path = os.pathsep.join(entry for entry in sys.path if entry)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {module}, {__name__}; {__name__}.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the caller
        )
        self.requests, self.replies = cast("tuple[IO[bytes], IO[bytes]]", (self.process.stdin, self.process.stdout))
        self.used = False

    def ask(self, request: object, answer: Answer | None) -> tuple[str, Any]:
        if not self.used and not _receive(self.replies):
            raise StorageError("a helper process did not start")
        self.used = True
        _send(self.requests, request)
        while (reply := _receive(self.replies)) and reply[0] == "question" and answer:
            _send(self.requests, answer(reply[1]))
        return cast("tuple[str, Any]", reply or ("died", None))

    def stop(self) -> int:
        self.process.kill()
        for pipe in (self.requests, self.replies):
            with suppress(OSError):
                pipe.close()
        return self.process.wait()


class _Pool:
    def __init__(self) -> None:
        self.capacity = 1
        self.idle: list[_Helper] = []
        self.busy = 0
        self.changed = threading.Condition()

    def take(self) -> _Helper:
        with self.changed:
            self.changed.wait_for(lambda: self.busy < self.capacity)
            helper = self.idle.pop() if self.idle else _Helper()
            self.busy += 1
            return helper

    def give_back(self, helper: _Helper | None) -> None:
        with self.changed:
            self.busy -= 1
            self.idle += [helper] if helper else []
            self.resize(self.capacity)

    def resize(self, capacity: int) -> None:
        with self.changed:
            self.capacity = capacity
            while self.idle and len(self.idle) + self.busy > capacity:
                self.idle.pop().stop()
            self.changed.notify_all()


_pool = _Pool()
_inherited: list[_Pool] = []
_pipes: list[IO[bytes]] = []
"""A helper keeps its pipes here: from its caller, and to it."""
_answers: list[Answer] = []


def _stop_idle() -> None:
    with _pool.changed:
        while _pool.idle:
            _pool.idle.pop().stop()


def _after_fork() -> None:
    global _pool
    _inherited.append(_pool)  # its helpers are the parent's: neither use them nor finalise them
    _pool = _Pool()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_stop_idle)
