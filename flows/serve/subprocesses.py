"""This module starts processes that end when the one that started them does, however that ends."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from prefect.settings import get_current_settings

GRACE = 15.0  # seconds that a child has to end by itself

Child = subprocess.Popen[bytes]


def start(
    module: str, *arguments: str, environment: dict[str, str] | None = None, sockets: Sequence[int] = ()
) -> Child:
    """Start a child in a session of its own, so that Ctrl-C reaches only the parent, which stops them in order."""
    chosen = get_current_settings().to_environment_variables(exclude_unset=True)
    settings = {name: chosen[name] for name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING") if name in chosen}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        env=os.environ | settings | (environment or {}),
        pass_fds=sockets,
        start_new_session=True,
    )


def stop(children: Sequence[Child]) -> None:
    for child in children:
        assert child.stdin is not None
        child.stdin.close()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE + 2)
        child.kill()
        child.wait()


def when_told_to_stop(wind_down: Callable[[], object]) -> None:
    """Have a child call `wind_down` when its input closes, which happens when the parent says so or dies."""

    def wait() -> None:
        os.read(0, 1)
        wind_down()
        time.sleep(GRACE)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()
