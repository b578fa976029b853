"""This module retries those failures of a remote store that are worth another try."""

import errno
from collections.abc import Callable, Iterator
from typing import TypeVar

import tenacity

R = TypeVar("R")

PATIENCE = 60.0
"""A request that keeps failing is given up after so many seconds."""

_BUSY = {errno.EBUSY, errno.EAGAIN, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
# By name, because the drivers are optional: aiohttp, botocore, azure-core and gcsfs.
_DROPPED = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
}
_HOPELESS = {"ClientSSLError", "SSLError", "NoCredentialsError"}


def retried(request: Callable[[], R]) -> R:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_random_exponential(multiplier=0.2, max=10),
        stop=tenacity.stop_before_delay(PATIENCE),
        reraise=True,
    )(request)


def is_transient(error: BaseException) -> bool:
    status = http_status(error)
    if status is not None and status not in (400, 409):  # S3 gives these for time-outs and clashes too
        return status in (408, 429) or (status >= 500 and status != 501)
    names = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if names & _HOPELESS:
        return False
    return bool(names & _DROPPED) or status == 409 or getattr(error, "errno", None) in _BUSY


def http_status(error: BaseException) -> int | None:
    """Return the status of the response behind an error, wherever its driver keeps it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(cause, name, None), int) and status >= 400:
                return status
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
