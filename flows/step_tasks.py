"""This module runs each step of a job's batches as a Prefect task, with an edge from the tasks that fed it."""

from typing import Any
from uuid import UUID

from attrs import frozen
from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import StateDetails
from prefect.states import Cancelled, Completed, Failed

from nirflow.storage import errors
from nirflow.tasks.plots.labels import printable
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, Step, pending

_LOGGED = 20  # failures for each task


# These two are no dataclasses, so that Prefect passes them on without walking through them.
@frozen
class _Input:
    batch: Batch
    run: Run


@frozen
class _Output:
    batch: Batch
    error: BaseException | None = None
    """This ends the whole run, as against the failure of one item."""


@task(cache_policy=NO_CACHE, persist_result=False)
def _run_step(step: Step, given: _Input) -> State[Any]:
    """The task fails if any item fails in it. Its state still holds the batch, whose other items go on."""
    try:
        batch = step(given.batch, given.run)
    except errors.Cancelled as error:
        return Cancelled(data=_Output([], error))
    except Exception as error:
        return Failed(data=_Output([], error), message=printable(error, 1000))
    failed_before = {item.number for item in given.batch if item.result.outcome == "failed"}
    failed = [item.result for item in batch if item.result.outcome == "failed" and item.number not in failed_before]
    lines = [printable(f"{result.source}: {result.spelled().reason}", 1000) for result in failed[:_LOGGED]]
    for line in lines:
        get_run_logger().error("%s", line)
    return Failed(data=_Output(batch), message=lines[0]) if lines else Completed(data=_Output(batch))


class StepTasks:
    """A job's `Driver` calls its steps through this. It notes which task last returned each item, to draw the edges."""

    def __init__(self) -> None:
        self._given_by: dict[int, UUID | None] = {}

    def __call__(self, step: Step, batch: Batch, run: Run) -> Batch:
        numbers = (
            number
            for item in batch
            for number in ([item.number] if item.number in self._given_by else item.joined_from)
        )
        # A state that is Completed, whatever that task's own was, because one bad file must not hold up the others.
        upstream: list[Any] = [
            Completed(data=True, state_details=StateDetails(task_run_id=identity))
            for identity in {self._given_by.get(number) for number in numbers} - {None}
        ]
        named = _run_step.with_options(name=step.__name__, task_run_name=lambda: _run_name(step, batch))
        state = named(step, _Input(batch, run), wait_for=upstream, return_state=True)
        output = state.result(raise_on_failure=False)
        if not isinstance(output, _Output):
            raise errors.NirflowError(f"Prefect did not run the step {step.__name__}: {state.message}")
        if output.error:
            raise output.error
        self._given_by |= dict.fromkeys((item.number for item in output.batch), state.state_details.task_run_id)
        return output.batch


def _run_name(step: Step, batch: Batch) -> str:
    if not batch:
        return step.__name__
    first, *others = pending(batch) or batch
    name = printable(first.found.name if first.found else first.result.source, 120)
    return f"{step.__name__} {name} and {len(others)} more" if others else f"{step.__name__} {name}"
