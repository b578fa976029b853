"""This module lists a job's keys, as pydantic models. All but the few of `_OwnKeys` are built from the options."""

import functools
import os
from collections.abc import Iterable
from typing import Annotated, Any

import pydantic

from nirflow.flows.jobfile.schedule import Schedule
from nirflow.storage.errors import UsageError
from nirflow.storage.model.hints import Hints
from nirflow.storage.options import Option, Texts, options_of
from nirflow.tasks.compare.options import CompareOptions
from nirflow.tasks.export.options import ExportOptions
from nirflow.tasks.run.options import Options


class _Section(pydantic.BaseModel, extra="forbid", frozen=True):
    pass


class _OwnKeys(_Section, frozen=True):
    name: str | None = None
    source: Texts = pydantic.Field(repr=False, min_length=1)
    target: str = pydantic.Field(repr=False)
    schedule: Schedule | None = None

    @pydantic.field_validator("source", "target", mode="before")
    @classmethod
    def _as_text(cls, place: Any) -> Any:
        if isinstance(place, list | tuple):
            return [cls._as_text(item) for item in place]
        return os.fspath(place) if isinstance(place, os.PathLike) else place


def given_values(section: pydantic.BaseModel | None, group: type) -> dict[str, Any]:
    """Return the values that a section of a job gives to the fields of a group of options."""
    values = {found.name: getattr(section, found.key, None) for found in options_of(group, "job")}
    return {name: value for name, value in values.items() if value is not None}


def _fields(options: Iterable[Option]) -> dict[str, Any]:
    fields = {}
    for found in options:
        kind = _HintKeys if found.type is Hints else Texts if found.repeatable else found.type
        aliases = pydantic.AliasChoices(found.key, "signal") if found.key == "signals" else None
        reader = pydantic.WrapValidator(functools.partial(_read, found))
        fields[found.key] = Annotated[kind | None, reader], pydantic.Field(None, validation_alias=aliases, repr=False)
    return fields


def _read(found: Option, value: Any, check_type: Any, info: pydantic.ValidationInfo) -> Any:
    """Turn a key's value into that of its option. A mapping may also give what `convert` takes, such as a stage."""
    folder, is_yaml = info.context or ("", True)
    if is_yaml or found.type in (bool, int, float):
        value = check_type(value)
    if isinstance(value, pydantic.BaseModel):
        value = given_values(value, Hints)
    try:
        return None if value is None else found.read(value, folder)
    except UsageError as error:
        raise ValueError(str(error).removeprefix(f"{found.flag}: ")) from None


def _section(name: str, options: Iterable[Option]) -> Any:
    """Make the field for a section such as `export`, which may also stand bare."""
    model = pydantic.create_model(name, __base__=_Section, **_fields(options))
    may_be_bare = pydantic.BeforeValidator(lambda keys: {} if keys is None or keys is True else keys)
    return Annotated[model | None, may_be_bare], None


_HintKeys: Any = pydantic.create_model("HintKeys", __base__=_Section, **_fields(options_of(Hints)))
_KINDS = [found for found in options_of(Hints) if found.name in ("spikes", "signals")]

JobKeys: Any = pydantic.create_model(
    "JobKeys",
    __base__=_OwnKeys,
    export=_section("ExportKeys", options_of(ExportOptions)),
    compare=_section("CompareKeys", [*options_of(CompareOptions), *_KINDS]),
    **_fields([*options_of(Options, "job"), *options_of(Hints)]),
)
