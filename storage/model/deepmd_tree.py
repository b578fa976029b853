"""This module finds the parts of a DeePMD-kit model in a document's tree.

The tree is DeePMD's own nested dict, with the model under `model`. That of a `.hlo` file is *traced*: it also has
StableHLO programs and their `constants`. That of a `.jax` folder is a *checkpoint*: it has `state` instead of `model`.
"""

from collections.abc import Iterator
from typing import Any

from nirflow.storage.model.document import Path

VARIABLES, SCRIPT, DISTANCE = "@variables", "model_def_script", "min_nbor_dist"

Model = dict[Any, Any]


def is_checkpoint(tree: Model) -> bool:
    return "model" not in tree and isinstance(tree.get("state"), dict) and isinstance(tree.get(SCRIPT), dict)


def is_model(tree: Model) -> bool:
    return isinstance(tree.get("model"), dict) or is_checkpoint(tree)


def is_traced(tree: Model) -> bool:
    return "stablehlo" in programs(tree) and isinstance(tree.get("constants"), dict)


def section(tree: Any, *keys: Any) -> Model:
    """Return the mapping that `keys` lead to, or an empty one."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def programs(tree: Model) -> Model:
    return {name: item for name, item in section(tree, VARIABLES).items() if str(name).startswith("stablehlo")}


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield `value` and everything in it, containers before their members."""
    yield path, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))


def submodels(tree: Model) -> dict[Path, Any]:
    """Return each model by its path: one, or those of a multi-task model."""
    if not is_checkpoint(tree):
        several = section(tree, "model", "model_dict")
        return {("model", "model_dict", name): item for name, item in several.items()} or {("model",): tree["model"]}
    top = ("state", "models") if "models" in tree["state"] else ("state",)
    named = {(*top, name): section(tree, *top, name) for name in section(tree, SCRIPT, "model_dict")}
    return named or {("state",): tree["state"]}
