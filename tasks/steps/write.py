"""Step 4: plan each target and commit it, unless it is already there."""

import functools
from collections.abc import Generator, Sequence
from typing import Any

from nirflow.storage.errors import DataError, TargetError
from nirflow.storage.model.document import READERS, Document, show
from nirflow.storage.model.findings import Finding, merged
from nirflow.storage.model.hints import Hints, agrees, option
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.proof.turn_back import stages_of
from nirflow.storage.writing import Writing
from nirflow.tasks.checks.values import probe_for
from nirflow.tasks.run.dispatch import share
from nirflow.tasks.run.work_item import Batch, Conversion, Run, pending
from nirflow.tasks.steps.plan import Plan, content_key, make_plan, versions
from nirflow.tasks.steps.tables import note_dropped
from nirflow.tasks.steps.up_to_date import check_not_only_copy, is_current, is_occupied
from nirflow.tasks.steps.validate import enforce

Steps = Generator[Sequence[str], None, None]

_ROUNDS = 10


def write(batch: Batch, run: Run) -> None:
    share(pending(batch), run, _in_step)


def _in_step(group: Batch, run: Run, runner: Runner) -> None:
    """Take each write as far as its next flush, and flush for all of them at once."""
    active = {conversion: _write(conversion, run, runner) for conversion in group}
    try:
        while active:
            paths: list[str] = []
            for conversion, steps in list(active.items()):
                run.engine.check_going()
                unflushed = None
                with conversion.attempt():
                    unflushed = next(steps, None)
                if unflushed is None:
                    del active[conversion]
                else:
                    paths += unflushed
            try:
                run.target.volume.flush(paths)
            except OSError as error:
                for conversion, steps in active.items():
                    with conversion.attempt():
                        steps.throw(error)
    finally:
        for steps in active.values():
            steps.close()


def _write(conversion: Conversion, run: Run, runner: Runner) -> Steps:
    settings, result = run.settings, conversion.result
    format, target = conversion.format, conversion.target
    plan = None
    note_dropped(result, conversion.document, format)
    for _ in range(_ROUNDS):  # each further round follows another run's change to the target
        if occupied := is_occupied(conversion, run):
            if is_current(conversion, run, runner):
                return
            format.check_replaceable(target)
            check_not_only_copy(conversion, run)
            if not settings.overwrite:
                remedy = "`overwrite: true` in the job" if settings.job else "--overwrite"
                why = ", as it does after a stage or its code has changed" if settings.stages else ""
                raise TargetError(f"this already holds something else{why}; {remedy} replaces it", target)
        plan = plan or make_plan(conversion, run, runner)
        result.plan = plan.estimate
        if settings.dry_run:
            result.outcome = "planned"
            return
        if (yield from plan.draft.commit(target, occupied, _writing(conversion, run, runner, plan))):
            result.outcome, result.target_bytes = "converted", plan.draft.size(target)
            return
    raise TargetError("other runs keep changing this", target)


def _writing(conversion: Conversion, run: Run, runner: Runner, plan: Plan) -> Writing:
    result, structural = conversion.result, list(conversion.result.findings)

    known = {(found.code, found.path) for found in structural}

    def advance(nbytes: int, resumed: bool) -> None:
        result.resumed_bytes += nbytes * resumed
        done = min(
            result.source_bytes * nbytes / max(1, plan.estimate.bytes), result.source_bytes - conversion.reported
        )
        conversion.reported += done
        run.progress.advance(done)

    def approve(findings: list[Finding]) -> dict[str, Any]:
        if conversion.source:
            conversion.source.check_unchanged()
        result.findings = structural + merged(found for found in findings if (found.code, found.path) not in known)
        _check_span(conversion.document, result.findings, run.settings.hints)
        enforce(result.findings, run.settings.strict)
        earlier = conversion.document.provenance
        original = earlier.get("source") or (conversion.found and conversion.found.location.name)
        return {
            "nirflow": versions()["nirflow"],
            "readers": READERS,
            "source": original,
            "place": conversion.found and conversion.found.location.address,
            "key": content_key(conversion, run),
            "hints": earlier.get("hints", {}) | run.settings.hints.given(),
            "declared": conversion.document.declared | earlier.get("declared", {}),
            "earlier_stages": stages_of(conversion.document),
        } | result.record()

    runner = run.engine.beside(plan.books) if runner is run.engine else runner
    return Writing(runner, plan.fingerprint, functools.partial(probe_for, conversion.document), advance, approve)


def _check_span(document: Document, findings: list[Finding], hints: Hints) -> None:
    """Refuses a --t0 or --t-max that leaves events outside the recording, which could then not be read."""
    outside = {found.path: found for found in findings if found.code == "time-range"}
    for path, leaf in document.leaves() if outside else ():
        given = {name: getattr(hints, name) for name in ("t0", "t_max")}
        names = [name for name, time in given.items() if time is not None and agrees(time, getattr(leaf, name, "0"))]
        if names and (found := outside.get(show(path))):
            remedy = "to keep only a window, use --time in an export, or the stage select"
            options = " or ".join(map(option, names))
            raise DataError(f"{options} cuts off events of {show(path)}: {found.message}; {remedy}")
