"""This module holds the edit `hessian`, for DeePMD-kit's energy models."""

from dataclasses import dataclass

from attrs import evolve

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.deepmd_tree import SCRIPT, is_model, section
from nirflow.storage.model.document import Document
from nirflow.tasks.stages.base import Applied, DocumentStage, StageContext


@dataclass(frozen=True, kw_only=True)
class Hessian(DocumentStage):
    """Has a DeePMD-kit energy model give its Hessian too, once it is traced to `.hlo` or `.savedmodel`."""

    name = "hessian"
    lossy = False

    def __post_init__(self) -> None:
        if self.on:
            raise UsageError("hessian applies to a whole model, so it takes no `on`")

    def run(self, document: Document, context: StageContext, applied: Applied) -> Document:
        if document.kind != "model" or not is_model(document.tree):
            return document
        if not (script := section(document.tree, SCRIPT)):
            raise DataError(f"the model has no {SCRIPT}, which is where DeePMD-kit looks for the Hessian option")
        for task in section(script, "model_dict").values() or [script]:
            if (kind := section(task, "fitting_net").get("type", "ener")) != "ener":
                raise DataError(f"only an energy model has a Hessian, and this one fits {kind!r}")
        applied[SCRIPT] = {}
        return evolve(document, tree=document.tree | {SCRIPT: script | {"hessian_mode": True}})
