"""Turns the settings of a dataclass into flags that several commands share, which typer cannot do by itself."""

import functools
import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, get_type_hints

import typer
from typer.core import TyperCommand

from loopserve.batch.messages import flag_name
from loopserve.errors import InputError
from loopserve.settings import declared
from loopserve.settings.checks import Checker

Command = Callable[..., None]

_LOG_LEVELS = ("debug", "info", "warning", "error")
REPEATS = " Can be repeated."


def option(topic: str | None, metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    """A flag that --help lists under `topic`."""
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, rich_help_panel=topic, **more)


class TopicCommand(TyperCommand):
    """Lists flags under their topics. Typer does so only in its boxed help, which cuts long names short."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        topics: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                other = f"{parameter.param_type_name.capitalize()}s"
                topics.setdefault(getattr(parameter, "rich_help_panel", None) or other, []).append(record)
        for topic, records in topics.items():
            with formatter.section(topic):
                formatter.write_dl(records)


class FlagSyntax(NamedTuple):
    """How a flag is written and parsed, where its setting's name and type do not say."""

    kind: Any = None
    parse: Callable[[Any], Any] | None = None
    names: tuple[str, ...] = ()
    hint: str = ""


class FlagGroup:
    target: ClassVar[type]
    """The dataclass whose settings become flags."""
    topics: ClassVar[Mapping[str, str]] = {}
    """The topic that begins at a setting. It also covers the settings declared after it, up to the next topic."""
    syntax: ClassVar[Mapping[str, FlagSyntax]] = {}
    without_flag: ClassVar[Collection[str]] = ()
    extra: ClassVar[Mapping[str, tuple[Any, str | None, str]]] = {}
    """The type, metavar and help of flags that are not settings. The group's `arguments` converts them."""
    ignored: ClassVar[Collection[str]] = ()
    """Hidden flags whose values `target` checks and drops."""
    ignored_switches: ClassVar[Collection[str]] = ()
    """Those of `ignored` that take no value."""

    def __init__(self, defaults: Mapping[str, Any] | None = None, /, **typed: Any) -> None:
        self.defaults = {name: value for name, value in (defaults or {}).items() if name in typed and value is not None}
        """The command's defaults, where they are not those of `target`."""
        self.given = {name: value for name, value in typed.items() if value is not None}
        """The flags that were typed, even at their defaults."""

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `target`: the flags that were given, and the command's defaults."""
        parsers = {name: syntax.parse for name, syntax in self.syntax.items() if syntax.parse}
        parsers |= {name: _number_or_text for name in self.ignored if name not in self.ignored_switches}
        parsed = {name: parsers[name](value) if name in parsers else value for name, value in self.given.items()}
        return self.defaults | parsed

    @classmethod
    def parameters(cls, defaults: Mapping[str, object]) -> dict[str, inspect.Parameter]:
        found, topic = {}, None
        for name, (setting, kind, _) in declared(cls.target).items():
            topic = cls.topics.get(name, topic)
            if name in cls.without_flag:
                continue
            syntax = cls.syntax.get(name, FlagSyntax())
            kind = syntax.kind or (kind if kind in (bool, int, float, Path) else str)
            default = defaults.get(name, getattr(cls.target, name, None))
            names = syntax.names or [_switch(name) if kind is bool and default is not False else flag_name(name)]
            shown = "" if default in (None, ()) or kind is bool else f" Default: {default}."
            text = setting.help + syntax.hint + shown
            found[name] = _parameter(name, kind | None, option(topic, setting.metavar, text, *names))
        for name, (kind, metavar, text) in cls.extra.items():
            topic = cls.topics.get(name, topic)
            found[name] = _parameter(name, kind | None, option(topic, metavar, text, flag_name(name)))
        for name in cls.ignored:
            kind, flag = (bool, _switch(name)) if name in cls.ignored_switches else (str, flag_name(name))
            found[name] = _parameter(name, kind | None, typer.Option(flag, hidden=True))
        return found


def with_flags(
    *, omit: Collection[str] = (), log_level: str = "warning", **defaults: object
) -> Callable[[Command], Command]:
    """Replaces each parameter that is annotated with a `FlagGroup` by that group's flags, and adds --log-level.

    `omit` names the settings that the command would not honour. `defaults` replace the settings' defaults.
    """
    timestamps = log_level == "info"  # a command that is quiet by default shows its warnings as plain messages

    def decorate(command: Command) -> Command:
        hints = get_type_hints(command, include_extras=True)
        groups = {name: hint for name, hint in hints.items() if isinstance(hint, type) and issubclass(hint, FlagGroup)}
        members = {name: group.parameters(defaults) for name, group in groups.items()}
        if unknown := {*omit, *defaults}.difference(*members.values()):
            raise TypeError(f"{command.__name__} has no flags named {sorted(unknown)}")

        @functools.wraps(command)
        def run(log_level: str, **values: Any) -> None:
            _start_logging(log_level, timestamps)
            for name, group in groups.items():
                typed = {member: values.pop(member) for member in members[name] if member not in omit}
                values[name] = group(defaults, **typed)
            command(**values)

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name])
            for name, parameter in inspect.signature(command).parameters.items()
            if name not in groups
        ]
        parameters += [flag for group in members.values() for name, flag in group.items() if name not in omit]
        text = f"{', '.join(_LOG_LEVELS)}. Default: {log_level}."
        parameters.append(_parameter("log_level", str, option(None, "LEVEL", text), log_level))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _switch(name: str) -> str:
    return f"{flag_name(name)}/{flag_name(f'no_{name}')}"


def _parameter(name: str, kind: Any, flag: Any, default: object = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])


def _start_logging(level: str, timestamps: bool) -> None:
    level = Checker(InputError).choice("--log-level", level.lower(), _LOG_LEVELS)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s" if timestamps else "%(message)s")
    for name in ("loopserve", "uvicorn"):
        logging.getLogger(name).setLevel(level.upper())
