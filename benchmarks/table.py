"""The results, as Markdown."""

from dataclasses import dataclass

from benchmarks.race import Contestant

HEADER = """\
| Job | Through | nirflow | Fastest peer | Speed-up | Target | Output, ours / peer's | Notes |
|---|---|--:|---|--:|--:|--:|---|"""


@dataclass(frozen=True)
class Line:
    job: str
    interface: str
    goal: float | None
    ours: Contestant
    peers: list[Contestant]

    def __str__(self) -> str:
        peer = min(self.peers, key=lambda contestant: contestant.seconds)
        ratio = peer.seconds / self.ours.seconds
        goal = "" if self.goal is None else f"{self.goal:g}×" + (" **missed**" if ratio < self.goal else "")
        sizes = f"{self.ours.size / 1e6:.4g} / {peer.size / 1e6:.4g} MB" if self.ours.size and peer.size else ""
        notes = "; ".join(filter(None, [self.ours.note, peer.note and f"peer: {peer.note}"]))
        times = [f"{self.ours.seconds:.3f} s", f"{peer.seconds:.3f} s, `{peer.name}`", f"{ratio:.2f}×"]
        return "| " + " | ".join([self.job, self.interface, *times, goal, sizes, notes]) + " |"
