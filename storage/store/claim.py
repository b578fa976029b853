"""Who may write a store's folder.

Runs append numbered tickets to the folder's work area, each by create-if-absent, so they are in one order
that all agree on. The last ticket's epoch holds the folder. A run of the same plan joins that epoch; one
of another plan starts a new epoch, but only once every run in the last is dead or silent. A seal is the
ticket that carries the finished root. It decides the content for good: whoever finds one publishes it.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal

from nirflow.storage.errors import NirflowError, TargetError
from nirflow.storage.files import owner
from nirflow.storage.files.location import Location
from nirflow.storage.store.places import WORK

LEASE = 120.0
"""Seconds of silence after which a run that may still be alive loses its claim."""

Action = Literal["write", "seal", "swap", "clear"]


class Superseded(Exception):
    """Another run has finished the folder or taken it over. Look at the target afresh."""


@dataclass(frozen=True)
class Ticket:
    number: int
    action: Action = "write"
    fingerprint: str = ""
    epoch: str = ""
    owner: str = ""
    token: str = ""
    expires: float = 0.0
    root: bytes = b""

    def encoded(self) -> bytes:
        header = {name: value for name, value in vars(self).items() if name not in ("number", "root")}
        return json.dumps(header | {"size": len(self.root)}).encode() + b"\n" + self.root

    @classmethod
    def decode(cls, number: int, data: bytes) -> "Ticket":
        """A ticket that a power cut left unfinished belongs to nobody."""
        line, _, root = data.partition(b"\n")
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            header = json.loads(line)
            if header.pop("size") == len(root):
                return cls(number, root=root, **header)
        return cls(number)


@dataclass(frozen=True)
class Log:
    """The tickets of one folder."""

    folder: Location

    @property
    def work(self) -> Location:
        return self.folder / WORK

    def place(self, number: int) -> Location:
        return self.work / f"claim.{number}"

    def numbers(self) -> list[int]:
        names = (name.partition(".") for name in self.folder.volume.children(self.work.path))
        return sorted(int(number) for kind, _, number in names if kind == "claim" and number.isdigit())

    def ticket(self, number: int) -> Ticket:
        return Ticket.decode(number, self.place(number).read_if_there() or b"")

    def tickets(self) -> list[Ticket]:
        return self.folder.volume.each(self.ticket, self.numbers())

    def seal(self) -> Ticket | None:
        return next((ticket for ticket in self.tickets() if ticket.action == "seal"), None)

    def append(self, ticket: Ticket) -> bool:
        place, data = self.place(ticket.number), ticket.encoded()
        try:
            self.folder.volume.make_folder(self.work.path)
            if self.folder.volume.create(place.path, [data], scratch=self.work.path):
                return True
        except FileNotFoundError:  # another run has just cleared the work area
            if self.folder.volume.remote:
                raise
        return place.read_if_there() == data  # a retried request may have met its own first attempt

    def is_live(self, ticket: Ticket) -> bool:
        if ticket.owner == owner.me():
            return ticket.token in _held
        if not ticket.owner or owner.is_alive(ticket.owner) is False:
            return False
        with suppress(ValueError):
            return time.time() < float((self.work / f"beat.{ticket.token}").read_if_there() or ticket.expires)
        return False


@dataclass(frozen=True)
class Claim:
    """A ticket that this run holds. It pickles, so that workers can check it."""

    log: Log
    ticket: Ticket

    @property
    def is_first(self) -> bool:
        return self.ticket.number == 0

    def check(self) -> Ticket:
        """The last ticket, if this claim still holds."""
        numbers = self.log.numbers()
        last = self.log.ticket(numbers[-1]) if numbers else None
        if last is None or (last.epoch, last.action) != (self.ticket.epoch, self.ticket.action):
            raise Superseded
        return last

    def seal(self, root: bytes) -> Ticket:
        while True:
            seal = replace(self.ticket, number=self.check().number + 1, action="seal", root=root)
            if self.log.append(seal):
                return seal

    def renew(self, seconds: float) -> None:
        beat, work = f"beat.{self.ticket.token}", self.log.work
        work.volume.replace((work / beat).path, [repr(time.time() + seconds).encode()], work.path)


@contextmanager
def claiming(folder: Location, fingerprint: str | None) -> Iterator[Claim]:
    """The right to write objects, shared with other runs of the same plan; with no plan, to delete them."""
    log = Log(folder)
    action: Action = "write" if fingerprint else "clear"
    while True:
        tickets = log.tickets()
        if any(ticket.action == "seal" for ticket in tickets):
            raise Superseded
        last = tickets[-1] if tickets else Ticket(-1)
        joining = (last.fingerprint, last.action) == (fingerprint, "write")
        if not joining and any(log.is_live(ticket) for ticket in tickets if ticket.epoch == last.epoch):
            if last.action != "write":  # that is soon over
                time.sleep(0.1)
                continue
            remedy = f"if it was killed on another machine, its claim ends within {LEASE:.0f} s"
            raise TargetError(f"another run is writing something else here; {remedy}", folder)
        with _holding(log, last.number + 1, action, fingerprint or "", last.epoch if joining else None) as claim:
            if claim:
                yield claim
                return


@contextmanager
def swapping(folder: Location) -> Iterator[Claim | None]:
    """The sole right to move a sealed folder into place, after any run that has it. None if that did it."""
    log = Log(folder)
    while (tickets := log.tickets()) and any(ticket.action == "seal" for ticket in tickets):
        if tickets[-1].action == "swap" and log.is_live(tickets[-1]):
            time.sleep(0.1)
            continue
        with _holding(log, tickets[-1].number + 1, "swap", "", None) as claim:
            if claim:
                yield claim
                return
    yield None


@contextmanager
def _holding(log: Log, number: int, action: Action, fingerprint: str, epoch: str | None) -> Iterator[Claim | None]:
    token = os.urandom(8).hex()
    claim = Claim(log, Ticket(number, action, fingerprint, epoch or token, owner.me(), token, time.time() + LEASE))
    _keep_alive(claim)
    try:
        yield claim if log.append(claim.ticket) else None
    except Superseded:
        raise
    except BaseException:
        del _held[token]
        _release(claim)
        raise
    finally:
        _held.pop(token, None)


def _release(claim: Claim) -> None:
    """Spare runs on other machines the wait. The store may be what failed, so this does not wait for it."""

    def release() -> None:
        with suppress(OSError, NirflowError, Superseded):
            claim.check()
            claim.renew(-LEASE)

    thread = threading.Thread(target=release, daemon=True)
    thread.start()
    thread.join(1.0)


_held: dict[str, Claim] = {}
_beating: set[int] = set()
os.register_at_fork(after_in_child=_held.clear)


def _keep_alive(claim: Claim) -> None:
    _held[claim.ticket.token] = claim
    if os.getpid() not in _beating:
        _beating.add(os.getpid())
        threading.Thread(target=_beat, name="nirflow-lease", daemon=True).start()


def _beat() -> None:
    while True:
        time.sleep(LEASE / 8)
        for claim in list(_held.values()):
            if claim.ticket.expires - time.time() < LEASE * 3 / 4:
                with suppress(OSError, NirflowError, Superseded):
                    claim.check()
                    claim.renew(LEASE)
