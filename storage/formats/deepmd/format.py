"""This module has DeePMD-kit's five containers. Only conversions that need the model built call DeePMD-kit."""

import re
from collections.abc import Collection

from nirflow.storage.errors import DataError, UnknownFormatError
from nirflow.storage.files.source import Source
from nirflow.storage.formats import folder_base
from nirflow.storage.formats.base import CheckFits, Format
from nirflow.storage.formats.deepmd import hdf5_file, model
from nirflow.storage.limits import KIB
from nirflow.storage.model import deepmd_tree
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions


def _as_model(document: Document) -> Document:
    """Return the document with a `model` in its tree. That of a checkpoint has to be rebuilt."""
    document = model.as_plain_data(document)
    if not deepmd_tree.is_checkpoint(document.tree):
        return document
    from nirflow.storage.formats.deepmd.rebuild import from_checkpoint

    return from_checkpoint(document)


class _Hdf5Model(Format):
    """`.dp` and `.hlo` are the same container, which holds traced programs only in the latter."""

    kinds = ("model",)
    is_traced = False

    def recognises(self, source: Source) -> bool:
        found = hdf5_file.read_json(source)
        return found is not None and deepmd_tree.is_traced(found) == self.is_traced

    def read(self, source: Source) -> Document:
        return hdf5_file.read(source, self.name)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        return hdf5_file.draft(document, options)


class Dp(_Hdf5Model):
    name = "dp"
    suffixes = (".dp",)

    def adapt(self, document: Document) -> Document:
        document = _as_model(document)
        return hdf5_file.adapt(model.without_programs(document) if deepmd_tree.is_traced(document.tree) else document)


class Hlo(_Hdf5Model):
    name = "hlo"
    suffixes = (".hlo",)
    is_traced = True

    def adapt(self, document: Document) -> Document:
        """Trace the model, unless it has programs and no stage has changed the model that is built into them."""
        document = hdf5_file.adapt(_as_model(document))
        tree = document.tree
        if deepmd_tree.is_traced(tree) and document.extras.get(model.TRACED_FROM) == model.digest(tree):
            return document
        from nirflow.storage.formats.deepmd.rebuild import with_new_programs

        return hdf5_file.adapt(with_new_programs(document))


class Yaml(Format):
    name = "yaml"
    suffixes = (".yaml", ".yml")
    kinds = ("model",)
    _SIGN = re.compile(rb"""^(?: *["']@(?:class|variables)["'] *:|model_def_script:|software: ["']?deepmd)""", re.M)
    _INLINE_SIGN = re.compile(rb"""[{,] *["']@(?:class|variables)["'] *:""")

    def recognises(self, source: Source) -> bool:
        if source.stat.is_folder or b"\0" in source.read(0, 64):
            return False
        named = source.location.name.lower().endswith(self.suffixes)
        head = source.read(0, 256 * KIB if named else KIB)
        if self._SIGN.search(head) or (named and self._INLINE_SIGN.search(head)):
            return named or not head.lstrip().startswith((b"{", b"["))
        if named and head and not head.startswith(b"version https://git-lfs"):
            raise UnknownFormatError("this YAML file is no DeePMD-kit model: it has no key @class or @variables")
        return False

    def read(self, source: Source) -> Document:
        from nirflow.storage.formats.deepmd import yaml_read

        return Document("model", yaml_read.read(source), origin=self.name)

    def adapt(self, document: Document) -> Document:
        from nirflow.storage.formats.deepmd import yaml_write

        return yaml_write.adapt(model.without_programs(_as_model(document)))

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.deepmd.yaml_write import YamlDraft

        return YamlDraft(document)


class Jax(folder_base.FolderFormat):
    name = "jax"
    suffixes = (".jax",)
    kinds = ("model",)
    marker = folder_base.CHECKPOINT

    def matches_listing(self, names: Collection[str]) -> bool:
        return deepmd_tree.SCRIPT in names and ("state" in names or self.marker in names)

    def read(self, source: Source) -> Document:
        from nirflow.storage.formats.deepmd import orbax

        return orbax.read(source)

    def adapt(self, document: Document) -> Document:
        from nirflow.storage.formats.deepmd import orbax_write, rebuild

        document = model.as_plain_data(document)
        if not deepmd_tree.is_checkpoint(document.tree):
            document = rebuild.to_checkpoint(document)
        return orbax_write.adapt(document)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.deepmd.orbax_write import CheckpointDraft

        return CheckpointDraft(document, options)


class SavedModel(folder_base.FolderFormat):
    name = "savedmodel"
    suffixes = (".savedmodel",)
    kinds = ("model",)
    marker = folder_base.SAVED_MODEL
    is_write_only = compares_itself = True

    def matches_listing(self, names: Collection[str]) -> bool:
        return self.marker in names

    def read(self, source: Source) -> Document:
        cause = "a .savedmodel cannot be read: it holds compiled programs, not the model's weights and settings"
        raise DataError(f"{cause}; convert the model that it was made from")

    def adapt(self, document: Document) -> Document:
        from nirflow.storage.formats.deepmd.rebuild import check_traceable

        document = model.keep_extras(model.without_programs(_as_model(document)))
        check_traceable(document.tree, ".savedmodel")
        document.left_out.append("the weights in a form that can be read back")
        return document

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.deepmd.saved_model import SavedModelDraft

        return SavedModelDraft(document, options)

    def difference(
        self, document: Document, target: Source, options: WriteOptions, executor: Executor, check_fits: CheckFits
    ) -> str | None:
        from nirflow.storage.formats.deepmd.saved_model import was_made_from

        is_same = was_made_from(target.location, document.tree)
        return None if is_same else "it was made from another, or has changed since"
