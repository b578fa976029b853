"""This module holds what a comparison finds.

A is the reference: a spike only in A is missing, and one only in B is extra.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

WORST = 5  # this many of the neurons that differ most are named


@dataclass(frozen=True)
class SpikeCounts:
    matched: int
    missing: int
    extra: int

    @property
    def score(self) -> float:
        """The score is matches / (n_a + n_b - matches). Two silent recordings agree."""
        return self.matched / total if (total := self.matched + self.missing + self.extra) else 1.0


@dataclass(frozen=True)
class Divergence:
    """A Divergence is the earliest spike without a partner. `step` is on A's clock."""

    sample: int
    neuron: int
    step: int
    only_in: str


@dataclass(frozen=True)
class SpikeAgreement:
    counts: SpikeCounts
    lag: int
    """B is later by this many steps."""
    worst: dict[int, SpikeCounts]
    first: Divergence | None
    outside: tuple[int, int] = (0, 0)
    """These unmatched spikes of A and of B are outside the other recording after the lag, and are not in `counts`."""


@dataclass(frozen=True)
class SignalAgreement:
    """B is about `gain` · A + `offset`; neither is known if the two are unrelated. Errors are root mean squares."""

    error: float
    fitted_error: float
    """This is in A's unit, once the gain and the offset are undone."""
    gain: float | None
    offset: float | None
    worst: dict[int, float]
    lag: int = 0
    largest: float = 0.0
    not_finite: int = 0
    """This many cells are left out, because one of the two is NaN or infinite there."""


@dataclass(frozen=True)
class Compared:
    """This is the result for one observable of each recording. It has `spikes` or `signal`."""

    a: str
    b: str
    dt: float
    t0: float
    spikes: SpikeAgreement | None = None
    signal: SignalAgreement | None = None

    @property
    def name(self) -> str:
        return self.a if self.a == self.b else f"{self.a} = {self.b}"


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    tolerance: int
    observables: list[Compared]
    """They are in the graph's order if `by_graph`, and else in A's."""
    by_graph: bool
    fail_under: float | None = None
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, path: str) -> Compared:
        return {item.a: item for item in self.observables}[path]

    @property
    def score(self) -> float | None:
        """This is the lowest score of any observable of spikes."""
        return min((item.spikes.counts.score for item in self.observables if item.spikes), default=None)

    @property
    def ok(self) -> bool:
        return self.fail_under is None or (self.score or 0.0) >= self.fail_under

    @property
    def first_divergence(self) -> Compared | None:
        """This is the first observable in the graph's order whose spikes differ, or without a graph the earliest."""
        found = [(item, item.spikes.first) for item in self.observables if item.spikes and item.spikes.first]
        if not self.by_graph:
            found.sort(key=lambda pair: pair[0].t0 + pair[1].step * pair[0].dt)
        return found[0][0] if found else None

    def to_json(self) -> dict[str, Any]:
        described, first = asdict(self), self.first_divergence
        for entry, item in zip(described["observables"], self.observables):
            if item.spikes:
                entry["spikes"] = entry["spikes"].pop("counts") | {"score": item.spikes.counts.score} | entry["spikes"]
        return {"ok": self.ok, "score": self.score, "first_divergence": first and first.a} | described
