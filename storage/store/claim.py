"""This module decides who may write a store's folder.

Runs add tickets to a chain in the folder's work area. Each is created, if absent, under the name of the
one before, so all runs agree on their order, and deleting the first voids them all. The last ticket's epoch
holds the folder. A run of the same plan joins that epoch; one of another plan starts a new epoch, but only
once every run in the last is dead or silent. A seal is the ticket that carries the finished root. It decides
the content for good: whoever finds one publishes it.

A run may be only frozen when it loses its claim. On a disk it then cannot touch the folder again, because
all its paths lead through a fence, an empty folder that its successor removes. On an object store, each of
its requests is conditional.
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
from nirflow.storage.files import process_id
from nirflow.storage.files.location import Location
from nirflow.storage.store.keys import FIRST_TICKET, WORK

LEASE = 120.0
"""After this many seconds of silence, a run that may still be alive loses its claim."""

Action = Literal["write", "seal", "swap", "clear"]


class Superseded(Exception):
    """Another run has finished the folder or taken it over. Look at the target afresh."""


@dataclass(frozen=True)
class Ticket:
    id: str
    action: Action = "write"
    fingerprint: str = ""
    epoch: str = ""
    owner: str = ""
    expires: float = 0.0
    root: bytes = b""

    def encoded(self) -> bytes:
        return json.dumps(vars(self) | {"root": len(self.root)}).encode() + b"\n" + self.root

    @classmethod
    def decode(cls, data: bytes, name: str) -> "Ticket":
        """Read a ticket. One that a power cut left unfinished belongs to nobody."""
        line, _, root = data.partition(b"\n")
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            header = json.loads(line)
            if header["root"] == len(root) and header["id"].isalnum() and header["epoch"].isalnum():
                return cls(**header | {"root": root})
        return cls(f"{name.partition('.')[2]}x")


@dataclass(frozen=True)
class Log:
    """A Log is the chain of tickets of one folder."""

    folder: Location

    @property
    def work(self) -> Location:
        return self.folder / WORK

    def after(self, ticket: Ticket | None) -> Location:
        return self.work / (f"claim.{ticket.id}" if ticket else FIRST_TICKET)

    def tickets(self) -> list[Ticket]:
        chain: list[Ticket] = []
        while (data := (place := self.after(chain[-1] if chain else None)).read_if_there()) is not None:
            if (ticket := Ticket.decode(data, place.name)) in chain:
                break
            chain.append(ticket)
        return chain

    def append(self, ticket: Ticket, previous: Ticket | None) -> bool:
        place, data = self.after(previous), ticket.encoded()
        try:
            if previous is None:
                self.folder.volume.make_folder(self.folder.path, parents=True)
                self.folder.volume.make_folder(self.work.path)
            if self.folder.volume.create(place.path, [data], scratch=self.work.path):
                return True
        except FileNotFoundError:  # another run has just cleared the work area
            if self.folder.volume.remote:
                raise
        return place.read_if_there() == data  # a retried request may have met its own first attempt

    def is_live(self, ticket: Ticket) -> bool:
        if ticket.owner == process_id.me():
            return ticket.id in _held
        if not ticket.owner or process_id.is_alive(ticket.owner) is False:
            return False
        with suppress(ValueError):
            return time.time() < float((self.work / f"beat.{ticket.id}").read_if_there() or ticket.expires)
        return False


def seal_in(tickets: list[Ticket]) -> Ticket | None:
    return next((ticket for ticket in tickets if ticket.action == "seal"), None)


@dataclass(frozen=True)
class Claim:
    """A Claim is a ticket that this run acts under. It pickles, so that workers can act under it too."""

    log: Log
    ticket: Ticket
    earlier: tuple[Ticket, ...] = ()
    """This is the chain before the ticket."""

    @property
    def folder(self) -> Location:
        """This is the folder, reached by way of the fence."""
        folder = self.log.folder
        return folder if folder.volume.remote else self._fence(self.ticket) / "../.."

    def check(self) -> list[Ticket]:
        """Return the chain, or raise Superseded if this claim no longer holds."""
        tickets = [*self.earlier, self.ticket]
        ends = [self.log.after(None), self.log.after(self.ticket)]
        first, later = self.log.folder.volume.each(Location.read_if_there, ends)
        if first != tickets[0].encoded() or later is not None:
            tickets = self.log.tickets()
        holds = (self.ticket.epoch, self.ticket.action)
        if self.ticket not in tickets or (tickets[-1].epoch, tickets[-1].action) != holds:
            raise Superseded
        return tickets

    def check_now_and_then(self) -> None:
        """Let a superseded run stop early. What keeps it harmless are the fence and the conditions."""
        if self.log.folder.volume.remote and time.monotonic() - _checked.get(self.ticket.id, -LEASE) > LEASE / 24:
            _checked[self.ticket.id] = time.monotonic()
            self.check()

    @contextmanager
    def entered(self) -> Iterator["Claim"]:
        """Put up this epoch's fence and take down the earlier ones."""
        volume = self.log.folder.volume
        try:
            if not volume.remote:
                volume.make_folder(self._fence(self.ticket).path)
            if self.earlier or not volume.remote:  # a later ticket may have missed its chain
                for earlier in self.check():
                    if earlier.epoch != self.ticket.epoch:
                        volume.remove_folder(self._fence(earlier).path)
            yield self
        except FileNotFoundError:
            if not volume.remote and not self.folder.stat():
                raise Superseded from None
            self.check()
            raise

    def sealed(self, root: bytes, tickets: list[Ticket]) -> "Claim":
        """Append a seal, and return its claim. `tickets` are the chain as just checked."""
        seal = replace(self.ticket, id=_new_id(), action="seal", root=root)
        while not self.log.append(seal, tickets[-1]):
            tickets = self.check()
        return Claim(self.log, seal, tuple(tickets))

    def renew(self, seconds: float) -> None:
        with suppress(OSError, NirflowError, Superseded):
            if self.ticket in self.log.tickets():
                beat = self.log.work / f"beat.{self.ticket.id}"
                beat.volume.replace(beat.path, [repr(time.time() + seconds).encode()], self.log.work.path)

    def _fence(self, ticket: Ticket) -> Location:
        return self.log.work / f"fence.{ticket.epoch}"


@contextmanager
def claiming(folder: Location, fingerprint: str | None) -> Iterator[Claim]:
    """Hold the right to write objects, shared with other runs of the same plan, or with no plan to delete them."""
    log = Log(folder)
    while not seal_in(tickets := log.tickets()):
        last = tickets[-1] if tickets else None
        joined = last if last and (last.fingerprint, last.action) == (fingerprint, "write") else None
        if last and not joined and any(log.is_live(ticket) for ticket in tickets if ticket.epoch == last.epoch):
            if last.action == "write":
                remedy = f"if it was killed on another machine, its claim ends within {LEASE:.0f} s"
                raise TargetError(f"another run is writing something else here; {remedy}", folder)
            time.sleep(0.1)
            continue
        epoch = joined.epoch if joined else _new_id()
        ticket = Ticket(_new_id(), "write" if fingerprint else "clear", fingerprint or "", epoch)
        with _holding(log, ticket, tickets) as claim:
            if claim:
                yield claim
                return
    raise Superseded


@contextmanager
def swapping(folder: Location) -> Iterator[tuple[Claim, Ticket]]:
    """Hold the sole right to move a sealed folder into place, after any run that has it. Yield it with the seal."""
    log = Log(folder)
    while seal := seal_in(tickets := log.tickets()):
        if tickets[-1].action == "swap" and log.is_live(tickets[-1]):
            time.sleep(0.1)
            continue
        with _holding(log, Ticket(_new_id(), "swap", epoch=_new_id()), tickets) as claim:
            if claim:
                yield claim, seal
                return
    raise Superseded


@contextmanager
def _holding(log: Log, ticket: Ticket, earlier: list[Ticket]) -> Iterator[Claim | None]:
    claim = Claim(log, replace(ticket, owner=process_id.me(), expires=time.time() + LEASE), tuple(earlier))
    _keep_alive(claim)
    try:
        if not log.append(claim.ticket, earlier[-1] if earlier else None):
            yield None
            return
        with claim.entered():
            yield claim
    except Superseded:
        raise
    except BaseException:
        # Spare runs on other machines the wait. The store may be what failed, so do not wait for it.
        del _held[ticket.id]
        release = threading.Thread(target=claim.renew, args=(-LEASE,), daemon=True)
        release.start()
        release.join(1.0)
        raise
    finally:
        _held.pop(ticket.id, None)
        _checked.pop(ticket.id, None)


def _new_id() -> str:
    return os.urandom(8).hex()


_held: dict[str, Claim] = {}
_checked: dict[str, float] = {}
_beating: set[int] = set()
os.register_at_fork(after_in_child=_held.clear)


def _keep_alive(claim: Claim) -> None:
    _held[claim.ticket.id], _checked[claim.ticket.id] = claim, time.monotonic()
    if os.getpid() not in _beating:
        _beating.add(os.getpid())
        threading.Thread(target=_beat, name="nirflow-lease", daemon=True).start()


def _beat() -> None:
    while not threading.Event().wait(LEASE / 8):
        for claim in list(_held.values()):
            if claim.ticket.expires - time.time() < LEASE * 3 / 4:
                claim.renew(LEASE)
