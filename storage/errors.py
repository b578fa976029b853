"""This module holds the exceptions, split by what the caller can do about them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nirflow.storage.secrets import scrub


class NirflowError(Exception):
    """A failure with a cause that is fit to show. `where` names the file it concerns."""

    def __init__(self, cause: str, where: object = None) -> None:
        self.cause = scrub(cause)
        self.where = None if where is None else scrub(str(where))
        super().__init__(self.cause)

    def reword(self, change: Callable[[str], str]) -> None:
        """Replace the cause with what `change` makes of it."""
        self.cause = change(self.cause)
        self.args = (self.cause,)

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" if self.where else self.cause


class UsageError(NirflowError, ValueError):
    """The call is wrong, whatever the data."""


class DataError(NirflowError):
    """The input cannot be read or converted as it is; trying again will not help."""


class UnknownFormatError(DataError):
    """No installed format recognises the file."""


class BusyError(DataError):
    """The input is still being written."""


class DamageError(DataError):
    """A store does not hold what its own record says."""


class TargetError(NirflowError):
    """The target holds something else, or another run is writing it."""


class StorageError(NirflowError):
    """A disk or a service failed. Work done so far is kept, and the same call resumes it."""


class Cancelled(BaseException):
    """The run was told to stop. Like Ctrl-C, this is no failure of any one file."""


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Give errors that name no file this one, and turn those of the operating system into ours."""
    try:
        yield
    except NirflowError as error:
        error.where = error.where or scrub(str(where))
        raise
    except OSError as error:
        cause = "no such file or folder" if isinstance(error, FileNotFoundError) else error.strerror or str(error)
        path = str(error.filename or where)
        raise StorageError(cause, path if "://" in path else os.path.normpath(path)) from error
