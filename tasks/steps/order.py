"""This module lists the five steps of a conversion in their order."""

from nirflow.tasks.run.work_item import Step
from nirflow.tasks.steps.ingest import ingest
from nirflow.tasks.steps.transform import transform
from nirflow.tasks.steps.validate import validate
from nirflow.tasks.steps.verify import verify
from nirflow.tasks.steps.write import write

AFTER_INGEST: tuple[Step, ...] = (validate, transform, write, verify)
STEPS: tuple[Step, ...] = (ingest, *AFTER_INGEST)
