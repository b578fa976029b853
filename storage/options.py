"""This module lets an option be defined once, for Python, the command line and job files.

A group of options is a dataclass whose fields are made by `option`. The three interfaces are built from those fields.
Messages name an option by its flag, and `spell` turns that into the spelling of the interface in use.
"""

import dataclasses
import difflib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from nirflow.storage.errors import NirflowError, UsageError

Group = TypeVar("Group", bound=type)
Interface = Literal["python", "command line", "job"]
Texts = str | list[str]

_by_flag: dict[str, "Option"] = {}
_interfaces: ContextVar[tuple[Interface, ...]] = ContextVar("interfaces", default=("python",))

# A word after a flag is its value if it is no plain word, or if backticks enclose both.
_MENTION = re.compile(
    r"`(?P<quoted>--[a-z0-9-]+)(?: (?P<quoted_value>[^`]+))?`|`[^`]*`"
    r"|(?<![^\s(])(?P<flag>--[a-z0-9-]+)(?![\w-]|\.\w)"
    r"(?: (?P<value>(?![a-z]+[,.:;)]?(?:\s|$)|--)[^\s;()`]*(?:\.\.\.|[^\s;()`,.:])))?"
)


@dataclasses.dataclass(frozen=True)
class Option:
    """This describes one option. Its name is that of its field, which is also its keyword in Python."""

    help: str
    metavar: str = ""
    """This stands for its value in `--help`."""
    type: Any = str
    """Text is read as this type. An option of the type `bool` is a switch."""
    commands: Collection[str] | None = None
    """These commands take it, and "job" stands for job files. None means all that take its group."""
    repeatable: bool = False
    parse: Callable[[Any], Any] | None = None
    """This turns a given value into that of the field, and raises ValueError if it cannot."""
    load: Callable[[Any, str], Any] | None = None
    """This replaces `parse` for a value that may name files. It also gets the folder in which their paths start."""
    name: str = ""
    flag: str = ""
    key: str = ""
    """The flag and the job key follow from the name, unless they are given."""

    def read(self, value: Any, folder: str = "") -> Any:
        """Return the field's value for a given one."""
        if self.load:
            return self.load(value, folder)
        try:
            return self.parse(value) if self.parse else value
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.flag}: {error}") from None

    def is_for(self, command: str) -> bool:
        return self.commands is None or command in self.commands


def option(default: Any, help: str, metavar: str = "", **details: Any) -> Any:
    """Make a field of a group. The `details` are further attributes of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, metavar, **details)})


def option_group(group: Group) -> Group:
    """Make the options of a dataclass known to `spell`."""
    _by_flag.update({found.flag: found for found in options_of(group)})
    return group


@functools.cache
def options_of(group: type, command: str | None = None) -> list[Option]:
    """List the options of a group, or those of them that a command takes."""
    options = []
    for field in dataclasses.fields(group):
        found: Option | None = field.metadata.get("option")
        if found and (command is None or found.is_for(command)):
            flag = found.flag or "--" + field.name.replace("_", "-")
            options.append(dataclasses.replace(found, name=field.name, flag=flag, key=found.key or field.name))
    return options


def read_keywords(command: str, keywords: Mapping[str, Any], *groups: type) -> list[dict[str, Any]]:
    """Sort a call's keywords into the field values of each group, and refuse those that the command does not take."""
    values: list[dict[str, Any]] = [{} for _ in groups]
    known = {found.name: (found, own) for group, own in zip(groups, values) for found in options_of(group, command)}
    for keyword, value in keywords.items():
        name = "signals" if keyword == "signal" else keyword
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            advice = f"did you mean {near[0]}?" if near else f"it takes {', '.join(known)}"
            raise UsageError(f"{command} has no option {keyword!r}; {advice}")
        if value is not None:
            found, own = known[name]
            own[name] = found.read(value)
    return values


def as_tuple(given: Any) -> tuple[Any, ...]:
    """Return the values of a repeatable option, of which one may be given bare."""
    return tuple(given) if isinstance(given, list | tuple) else (given,)


@contextmanager
def spelling_for(*interfaces: Interface) -> Iterator[None]:
    """Spell options for these interfaces within the block. The first that has an option decides."""
    token = _interfaces.set(interfaces)
    try:
        yield
    finally:
        _interfaces.reset(token)


@contextmanager
def spelling_for_job() -> Iterator[None]:
    """Spell options as job keys within the block, and those that are none as the caller does."""
    with spelling_for("job", *_interfaces.get()), spelled_errors():
        yield


@contextmanager
def spelled_errors() -> Iterator[None]:
    """Spell the options in any error that leaves the block. This also serves as a decorator."""
    try:
        yield
    except NirflowError as error:
        error.reword(spell)
        raise


def spell(message: str) -> str:
    """Rewrite the flags in a message, so that `--dt 1ms` becomes `dt="1ms"` in Python and `dt: 1ms` in a job."""
    return _MENTION.sub(_spelled, message) if "--" in message else message


def _spelled(mention: re.Match[str]) -> str:
    found = _by_flag.get(mention["quoted"] or mention["flag"])
    if found is None:
        return mention[0]
    interface = next(one for one in _interfaces.get() if one != "job" or found.is_for("job"))
    if interface == "command line":
        return mention[0]
    value = mention["quoted_value"] or mention["value"]
    if found.type is bool:
        switch = f"`{found.key}: true`" if interface == "job" else f"`{found.name}=True`"
        return f"{switch} {value}" if value else switch
    if value is None:
        return f"`{found.key if interface == 'job' else found.name}`"
    if interface == "job":
        return f"`{found.key}: {value}`"
    return f"`{found.name}={value}`" if found.type in (int, float) else f'`{found.name}="{value}"`'
