"""This module sets Prefect up for as long as one of nirflow's own commands runs. A user's own setting wins."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_CONSOLE = "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"
_SETTINGS = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "http://127.0.0.1",
    "PREFECT_CLIENT_MAX_RETRIES": "3",
}


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Turn telemetry off. This must enclose the first import of Prefect, which reads the setting."""
    with _in_environment({"DO_NOT_TRACK": "1"}):
        yield


@contextmanager
def own_settings() -> Iterator[None]:
    """Put our settings into the environment, from which servers and runs in other processes inherit them."""
    import prefect.main  # noqa: F401  It sets up the console, which must not stay as quiet as it is made here.
    from prefect.context import refresh_global_settings_context
    from prefect.settings import get_current_settings

    chosen = get_current_settings().to_environment_variables(exclude_unset=True)
    ours = {name: value for name, value in _SETTINGS.items() if name not in chosen}
    consoles = [item for item in logging.getLogger().handlers if item.name == "console" and _CONSOLE not in os.environ]

    def is_critical(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.CRITICAL

    with ExitStack() as stack:
        for console in consoles:
            console.addFilter(is_critical)
            stack.callback(console.removeFilter, is_critical)
        stack.callback(refresh_global_settings_context)
        stack.enter_context(_in_environment(ours | {_CONSOLE: "CRITICAL"}))
        refresh_global_settings_context()
        yield


@contextmanager
def _in_environment(values: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
