"""This module reads one call of nirflow, from Python or from the command line: its places and its options."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from nirflow.storage.files.location import is_place, locate
from nirflow.storage.files.storage_options import using_storage_options
from nirflow.storage.model.hints import Hints
from nirflow.storage.options import Option, options_of, read_keywords, spelled_errors
from nirflow.tasks.compare.options import CompareOptions
from nirflow.tasks.export.options import ExportOptions
from nirflow.tasks.run.options import Options

Function = TypeVar("Function", bound=Callable[..., Any])

_OWN_GROUP = {"export": ExportOptions, "compare": CompareOptions}
_TAKE_HINTS = ("open", "inspect", "convert", "export", "validate", "verify", "diff", "compare", "the task ingest")


class Call(NamedTuple):
    """These are a call's arguments, read and checked."""

    places: list[Any]
    """Each path or URL has become a `Location`. Anything else, such as a document, is as it was given."""
    options: Options
    own: Any
    """These are the `ExportOptions` or `CompareOptions`, for those two commands."""


def read_call(command: str, keywords: Mapping[str, Any], *places: Any) -> Call:
    """Read the arguments, and refuse a keyword that the command does not take."""
    keywords, groups = dict(keywords), _groups(command)
    with using_storage_options(keywords.pop("storage_options", None)):
        located = [locate(place) if is_place(place) else place for place in places]
        values = dict(zip(groups, read_keywords(command, keywords, *groups)))
    own = _OWN_GROUP.get(command)
    return Call(located, Options(**values[Options], hints=Hints(**values.get(Hints, {}))), own and own(**values[own]))


def options_for(command: str) -> list[Option]:
    """List all options that a command takes."""
    return [found for group in _groups(command) for found in options_of(group, command)]


def takes_options_of(command: str) -> Callable[[Function], Function]:
    """Decorate a public function, so that `help` shows its `**options`, and its errors spell them for the caller."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        named = [given for given in signature.parameters.values() if given.kind != given.VAR_KEYWORD]
        names = [found.name for found in options_for(command) if found.name not in signature.parameters]
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY, default=None)
        public = cast(Any, spelled_errors()(function))
        public.__signature__ = signature.replace(parameters=[*named, *map(keyword, [*names, "storage_options"])])
        return cast(Function, public)

    return decorate


def _groups(command: str) -> list[type]:
    groups: list[type] = [_OWN_GROUP[command]] if command in _OWN_GROUP else []
    return [*groups, Options, Hints] if command in _TAKE_HINTS else [*groups, Options]
