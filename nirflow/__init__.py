"""NIR graphs and spike recordings, to Zarr and back.

Names load on first use, so that importing this package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nirflow.api import compare, convert, diff, export, inspect, open, run, stage, validate, verify, write
    from nirflow.dataset import Dataset
    from nirflow.live import Recorder, record, recover
    from nirflow.storage.arrays.base import Array
    from nirflow.storage.errors import (
        Cancelled,
        DamageError,
        DataError,
        NirflowError,
        StorageError,
        TargetError,
        UsageError,
    )
    from nirflow.storage.formats.bittensor.tensor import BittensorTensor
    from nirflow.storage.interop.nengo import from_nengo
    from nirflow.storage.model.document import Document
    from nirflow.storage.model.findings import Finding
    from nirflow.storage.model.observables import Events, Grid, PaddedEvents
    from nirflow.storage.model.stage_registry import register
    from nirflow.tasks.run.report import BatchError, Report, Result
    from nirflow.tasks.run.work_item import Progress
    from nirflow.tasks.stages.base import ArrayStage
    from nirflow.tasks.stages.chain import Pipeline

_HOMES = {
    "api": ("compare", "convert", "diff", "export", "inspect", "open", "run", "stage", "validate", "verify", "write"),
    "dataset": ("Dataset",),
    "live": ("Recorder", "record", "recover"),
    "storage.array": ("Array",),
    "storage.document": ("Document",),
    "storage.errors": (
        "Cancelled",
        "DamageError",
        "DataError",
        "NirflowError",
        "StorageError",
        "TargetError",
        "UsageError",
    ),
    "storage.findings": ("Finding",),
    "storage.nengo_probes": ("from_nengo",),
    "storage.observables": ("Events", "Grid", "PaddedEvents"),
    "storage.plugins": ("register",),
    "storage.tensors.bittensor": ("BittensorTensor",),
    "tasks.stages.base": ("ArrayStage",),
    "tasks.stages.chain": ("Pipeline",),
    "tasks.conversion": ("Progress",),
    "tasks.report": ("BatchError", "Report", "Result"),
}

__all__ = [
    "Array",
    "ArrayStage",
    "BatchError",
    "BittensorTensor",
    "Cancelled",
    "DamageError",
    "DataError",
    "Dataset",
    "Document",
    "Events",
    "Finding",
    "Grid",
    "NirflowError",
    "PaddedEvents",
    "Pipeline",
    "Progress",
    "Recorder",
    "Report",
    "Result",
    "StorageError",
    "TargetError",
    "UsageError",
    "compare",
    "convert",
    "diff",
    "export",
    "from_nengo",
    "inspect",
    "open",
    "record",
    "recover",
    "register",
    "run",
    "stage",
    "validate",
    "verify",
    "write",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("nirflow")
    if name == "testing":
        return importlib.import_module("nirflow.testing")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"nirflow.{home}"), name)
    raise AttributeError(f"module 'nirflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
