"""A flow of your own: nirflow's tasks, mapped over a folder, with a task of yours between them.

python examples/own_flow.py incoming spikes-only [dask]
"""

import sys

import prefect

from nirflow.flows.tasks import discover, ingest, transform, validate, verify, write


@prefect.task
def drop_voltages(document):
    document = document.copy()
    if document.kind == "recording":
        for node, observables in document.items():
            if observables.pop("v", None) is not None:
                prefect.get_run_logger().info("Dropped the voltages of %s", node)
    return document


@prefect.flow
def archive_spikes(src, dst):
    documents = validate.map(ingest.map(discover(src)))
    documents = transform.map(drop_voltages.map(documents), prefect.unmapped(["to-events:on=*/spikes"]))
    written = write.with_options(retries=3, retry_delay_seconds=1).map(documents, dst)
    return verify.map(written).result()


if __name__ == "__main__":
    source, target, *more = sys.argv[1:]
    if more == ["dask"]:
        from prefect_dask import DaskTaskRunner

        runner = DaskTaskRunner(cluster_kwargs={"n_workers": 2, "dashboard_address": None})
        archive_spikes = archive_spikes.with_options(task_runner=runner)
    for result in archive_spikes(source, target):
        print(result.outcome, result.target, result.proof)
