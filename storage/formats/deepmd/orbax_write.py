"""This module writes an Orbax checkpoint as Orbax would, without it or JAX."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError, StorageError
from nirflow.storage.formats.deepmd import orbax
from nirflow.storage.formats.deepmd.model import arrays_in
from nirflow.storage.formats.folder_base import CHECKPOINT, ModelFolderDraft
from nirflow.storage.model.deepmd_tree import SCRIPT, Model, walk
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.findings import Finding
from nirflow.storage.writing import OutputArray, WriteOptions, Writing, bundle_blocks

_HANDLERS = {
    SCRIPT: "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler",
    "state": "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler",
}


def adapt(document: Document) -> Document:
    """Refuse what a stage or a caller has made of a checkpoint, if Orbax has no place for it."""
    names = [orbax.dotted(path) for path, _ in _entries(document.tree["state"])]
    if len(set(names)) < len(names):
        raise DataError("two paths in the state are the same once they are joined with dots, as Orbax joins them")
    for path, value in walk(document.tree):
        in_state = path[:1] == ("state",) and isinstance(value, Array | dict | list | None)
        in_script = path[:1] == (SCRIPT,) and not isinstance(value, Array)
        numbered = isinstance(value, dict) and not all(isinstance(key, str) for key in value)
        if numbered or (path and not in_state and not in_script):
            raise DataError(f"a .jax folder cannot hold {show_path(path)}; a Zarr target can")
    return document


def _entries(state: Model) -> Iterator[tuple[Path, Any]]:
    return ((path, item) for path, item in walk(state) if path and not (isinstance(item, dict | list) and item))


class CheckpointDraft(ModelFolderDraft):
    marker = CHECKPOINT

    def __init__(self, document: Document, options: WriteOptions) -> None:
        self.document = document
        self.outputs = [OutputArray.of(path, array, options.largest_block) for path, array in arrays_in(document.tree)]

    def write(self, path: str, writing: Writing) -> None:
        findings: list[Finding] = []
        stores = self._lay_out(path)
        for bundle in bundle_blocks(writing.blocks(self.outputs)):
            with _transaction() as transaction:
                for block in bundle:
                    with block.loaded() as (values, found):
                        region = block.output.tiling.region(block.number)
                        stores[block.position].with_transaction(transaction)[region].write(values).result()
                    findings += found
            writing.advance(sum(block.nbytes for block in bundle), False)
        writing.approve(findings)

    def save(self, path: str) -> None:
        """Write everything at once, for a copy that DeePMD-kit is to read."""
        stores = self._lay_out(path)
        with _transaction() as transaction:
            for store, output in zip(stores, self.outputs):
                store.with_transaction(transaction).write(output.array.read()).result()

    def _lay_out(self, folder: str) -> list[Any]:
        """Write all but the values, and return TensorStore's handle for each array."""
        tree, extras = self.document.tree, self.document.extras
        entries, shardings = {}, dict[str, str]()
        for path, item in _entries(tree["state"]):
            if isinstance(item, Array):
                place = extras.get("placed", {}).get(orbax.dotted(path), orbax.USUAL_PLACEMENT)
                value = {"value_type": place["type"], "skip_deserialize": False, "write_shape": item.shape}
                if place["sharding"]:
                    shardings[orbax.sharding_key(orbax.dotted(path))] = place["sharding"]
            else:
                value = {
                    "value_type": next(k for k, make in orbax.EMPTY.items() if make() == item),
                    "skip_deserialize": True,
                }
            keys = [
                {"key": str(key), "key_type": orbax.POSITION if isinstance(key, int) else orbax.KEY} for key in path
            ]
            entries[repr(tuple(map(str, path)))] = {"key_metadata": keys, "value_metadata": value}
        layout = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
        files: dict[str, Model] = {
            orbax.TREE: {"tree_metadata": entries} | layout,
            CHECKPOINT: {"item_handlers": _HANDLERS},
        }
        for name, described in files.items():
            custom = {"custom_metadata": extras.get("custom", {}).get(f"custom_metadata in {name}")}
            orbax.write_file(folder, name, json.dumps(described | custom).encode())
        orbax.write_file(folder, orbax.SCRIPT_FILE, json.dumps(tree[SCRIPT]).encode())
        orbax.write_file(folder, orbax.SHARDING, json.dumps(shardings).encode())
        for part in ("", "state/", f"{SCRIPT}/"):
            orbax.write_file(folder, f"{part}commit_success.txt", b"Checkpoint commit was successful")
        return self._create(folder)

    def _create(self, folder: str) -> list[Any]:
        library = orbax.tensorstore()
        context, stores = library.Context(), []
        with _transaction() as transaction:
            for output in self.outputs:
                spec = orbax.spec_of(folder, orbax.dotted(output.path[1:]), "zarr")
                spec["metadata"] = {"chunks": output.tiling.chunk, "compressor": {"id": "zstd", "level": 1}}
                schema = {"shape": output.array.shape, "dtype": output.array.dtype.name}
                store = library.open(spec, create=True, context=context, transaction=transaction, **schema).result()
                stores.append(store)
        return [store.with_transaction(None) for store in stores]


@contextmanager
def _transaction() -> Iterator[Any]:
    """Commit writes together, because the database keeps every version of its index."""
    try:
        with orbax.tensorstore().Transaction(atomic=True) as transaction:
            yield transaction
    except ValueError as error:
        raise StorageError(f"TensorStore could not write the checkpoint: {orbax.short_cause(error)}") from None
