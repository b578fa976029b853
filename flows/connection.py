"""This module picks the Prefect server: the configured one, else that of `nirflow serve`, else an embedded one."""

import fcntl
import logging
import os
import secrets
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.context import refresh_global_settings_context
from prefect.exceptions import PrefectException
from prefect.settings import get_current_settings, temporary_settings

from nirflow.storage.errors import StorageError, UsageError
from nirflow.storage.secrets import split

AWAY = (httpx.HTTPError, PrefectException, RuntimeError)
"""Prefect's client raises these when its server is gone, or says no."""


def password_file() -> Path:
    return get_current_settings().home / "nirflow-password"


def password() -> str:
    """Return the dashboard's password as `user:secret`. It is made on first use."""
    path = password_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.fchmod(file.fileno(), 0o600)
        if not (text := file.read().strip()):
            print(text := f"admin:{secrets.token_urlsafe(24)}", file=file)
    return text


@contextmanager
def announced(url: str) -> Iterator[None]:
    """Tell runs with the same Prefect home to use this server. The lock says that the note is current."""
    with open(_note(), "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            remedy = "give all jobs to one `nirflow serve`, or set another PREFECT_HOME"
            raise UsageError(f"a server for this Prefect home is already running at {_served()}; {remedy}") from None
        file.truncate(0)
        print(url, file=file, flush=True)
        with _using(url):
            yield


@contextmanager
def connected() -> Iterator[None]:
    if get_current_settings().api.url:
        yield
    elif url := _served():
        with _using(url):
            yield
    else:
        _bypass_proxy()
        # For the whole process, because the embedded server lives as long as that does.
        secret = os.environ.setdefault("PREFECT_SERVER_API_AUTH_STRING", secrets.token_urlsafe(24))
        os.environ.setdefault("PREFECT_API_AUTH_STRING", secret)
        refresh_global_settings_context()
        logging.getLogger("prefect").addFilter(_is_news)
        yield


@contextmanager
def impatient_client() -> Iterator[SyncPrefectClient]:
    """Open a client that gives up at once, for callers that will ask again anyway. It is for this thread only."""
    with (
        temporary_settings({"client.max_retries": 0, "client.server_version_check_enabled": False}),
        get_client(httpx_settings={"timeout": 10}, sync_client=True) as client,
    ):
        yield client


def unreachable(error: Exception) -> StorageError:
    server = split(get_current_settings().api.url or "the embedded server")[0]
    refused = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 401
    cause = "it wants a password; set PREFECT_API_AUTH_STRING" if refused else str(error).partition("\n")[0]
    return StorageError(f"the Prefect server cannot be used: {cause}", server)


def _is_news(record: logging.LogRecord) -> bool:
    """Drop the line that the embedded server logs when the process ends, long after the run that started it."""
    return not str(record.msg).startswith("Stopping temporary server")


def _note() -> Path:
    return get_current_settings().home / "nirflow-server"


def _served() -> str | None:
    with suppress(FileNotFoundError), open(_note()) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip()
    return None


@contextmanager
def _using(url: str) -> Iterator[None]:
    _bypass_proxy()
    with temporary_settings({"api.url": f"{url}/api", "api.auth_string": password()}):
        yield


def _bypass_proxy() -> None:
    """A proxy cannot reach our loopback, and must not be sent the password."""
    proxies = urllib.request.getproxies()
    exempt = [host for host in proxies.pop("no", "").split(",") if host]
    if proxies and not {"*", "127.0.0.1"}.intersection(exempt):
        os.environ["no_proxy"] = ",".join([*exempt, "127.0.0.1"])
