"""This module puts a comparison in words and tables, the same for the terminal, the page and the dashboard."""

from nirflow.tasks.compare.results import Compared, Comparison

Table = list[list[str]]
"""A Table's first row is the header, and its first column holds names from data."""


def tables(comparison: Comparison) -> list[Table]:
    spikes = [["spikes", "score", "matched", "missing", "extra", "lag", "step", "neurons that differ most"]]
    signals = [["signal", "rms error", "after fit", "gain", "offset", "lag", "step", "neurons that differ most"]]
    for item in comparison.observables:
        if found := item.spikes:
            numbers = [f"{count:,}" for count in vars(found.counts).values()]
            worst = ", ".join(f"{n} (-{counts.missing:,} +{counts.extra:,})" for n, counts in found.worst.items())
            spikes.append([item.name, score(found.counts.score), *numbers, str(found.lag), _time(item.dt), worst])
        elif fit := item.signal:
            numbers = ["-" if x is None else f"{x:.5g}" for x in (fit.error, fit.fitted_error, fit.gain, fit.offset)]
            signals.append([item.name, *numbers, str(fit.lag), _time(item.dt), ", ".join(map(str, fit.worst))])
    return [table for table in (spikes, signals) if len(table) > 1]


def remarks(comparison: Comparison) -> list[str]:
    """Return what there is to say about a comparison, beginning with the verdict."""
    lines = []
    if comparison.score is not None:
        within = f"within {comparison.tolerance} step{'s' * (comparison.tolerance != 1)}"
        limit = "" if comparison.ok else f", which is under {comparison.fail_under:g}"
        lines.append(f"The lowest score {within} is {score(comparison.score)}{limit}")
    if item := comparison.first_divergence:
        lines.append(f"First divergence{' in graph order' * comparison.by_graph}: {item.name}, {divergence(item)}")
    for item in comparison.observables:
        if item.spikes and any(outside := item.spikes.outside):
            counted = f"{outside[0]:,} spikes of A and {outside[1]:,} of B"
            lines.append(f"{item.name}: {counted} are left out, being outside the common time after the lag")
        if item.signal and item.signal.not_finite:
            lines.append(f"{item.name}: {item.signal.not_finite:,} cells are left out, being NaN or infinite")
    return lines + comparison.notes


def divergence(item: Compared) -> str:
    if not (first := item.spikes and item.spikes.first):
        return "every spike is matched"
    when = f"step {first.step} ({_time(item.t0 + first.step * item.dt)})"
    return f"sample {first.sample}, neuron {first.neuron} fires at {when} only in {first.only_in}"


def score(value: float) -> str:
    """Format a score, so that only full agreement is shown as 1."""
    return f"{value if value == 1 else min(value, 0.999):.3f}"


def _time(seconds: float) -> str:
    return f"{seconds:.6g} s" if abs(seconds) >= 1 else f"{seconds * 1e3:.6g} ms"
