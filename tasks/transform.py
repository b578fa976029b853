"""Step 3: apply the pipeline of stages, lazily. Values change as the write step reads them."""

from nirflow.tasks.conversion import Batch, Run, pending


def transform(batch: Batch, run: Run) -> None:
    for conversion in pending(batch):
        with conversion.attempt():
            for stage in run.settings.stages:
                conversion.document = stage(conversion.document)
