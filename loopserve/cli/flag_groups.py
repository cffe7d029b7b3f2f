"""Turns the settings of a dataclass into flags that several commands share, which typer cannot do by itself."""

import functools
import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, get_type_hints

import typer

from loopserve.checks import Checker
from loopserve.cli.terminal import InputError
from loopserve.settings import declared

Command = Callable[..., None]

_LOG_LEVELS = ("debug", "info", "warning", "error")


class FlagSyntax(NamedTuple):
    """How a flag is written and parsed, where its setting's name and type do not say."""

    kind: Any = None
    parse: Callable[[Any], Any] | None = None
    names: tuple[str, ...] = ()
    hint: str = ""


class FlagGroup:
    target: ClassVar[type]
    """The dataclass whose settings become flags."""
    syntax: ClassVar[Mapping[str, FlagSyntax]] = {}
    without_flag: ClassVar[Collection[str]] = ()
    extra: ClassVar[Mapping[str, tuple[Any, str | None, str]]] = {}
    """The type, metavar and help of flags that are no settings. The group's `arguments` must turn them into some."""
    ignored: ClassVar[Collection[str]] = ()
    """Hidden flags whose values `target` checks and drops. Those that take no value are also in the next."""
    ignored_switches: ClassVar[Collection[str]] = ()

    def __init__(self, defaults: Mapping[str, Any] | None = None, /, **typed: Any) -> None:
        self.defaults = {name: value for name, value in (defaults or {}).items() if name in typed and value is not None}
        """The command's defaults, where they are not those of `target`."""
        self.given = {name: value for name, value in typed.items() if value is not None}
        """The flags that were typed, even at their defaults."""

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `target`: the flags that were given, and the command's defaults."""
        parsers = {name: own.parse for name, own in self.syntax.items() if own.parse}
        parsers |= {name: _number_or_text for name in self.ignored if name not in self.ignored_switches}
        parsed = {name: parsers[name](value) if name in parsers else value for name, value in self.given.items()}
        return self.defaults | parsed

    @classmethod
    def parameters(cls, defaults: Mapping[str, object]) -> dict[str, inspect.Parameter]:
        found = {}
        for name, (setting, kind, _) in declared(cls.target).items():
            if name in cls.without_flag:
                continue
            syntax, flag = cls.syntax.get(name, FlagSyntax()), name.replace("_", "-")
            kind = syntax.kind or (kind if kind in (bool, int, float, Path) else str)
            default = defaults.get(name, getattr(cls.target, name, None))
            names = syntax.names or [f"--{flag}/--no-{flag}" if kind is bool and default is not False else f"--{flag}"]
            shown = "" if default in (None, ()) or kind is bool else f" Default: {default}."
            text = setting.help + syntax.hint + shown
            option = typer.Option(*names, help=text, metavar=setting.metavar, show_default=False)
            found[name] = _parameter(name, Annotated[kind | None, option], None)
        for name, (kind, metavar, text) in cls.extra.items():
            option = typer.Option(f"--{name.replace('_', '-')}", help=text, metavar=metavar, show_default=False)
            found[name] = _parameter(name, Annotated[kind | None, option], None)
        for name in cls.ignored:
            flag, kind = name.replace("_", "-"), bool if name in cls.ignored_switches else str
            option = typer.Option(f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}", hidden=True)
            found[name] = _parameter(name, Annotated[kind | None, option], None)
        return found


def with_flags(
    *, omit: Collection[str] = (), log_level: str = "warning", **defaults: object
) -> Callable[[Command], Command]:
    """Replaces each parameter that is annotated with a `FlagGroup` by that group's flags, and adds --log-level.

    `omit` names the settings that the command would not honour. `defaults` are the command's own, by setting.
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
            built = {
                name: group(defaults, **{member: values.pop(member, None) for member in members[name]})
                for name, group in groups.items()
            }
            command(**values, **built)

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name])
            for name, parameter in inspect.signature(command).parameters.items()
            if name not in groups
        ]
        parameters += [own for group in members.values() for name, own in group.items() if name not in omit]
        option = typer.Option(
            help=f"{', '.join(_LOG_LEVELS)}. Default: {log_level}.", metavar="LEVEL", show_default=False
        )
        parameters.append(_parameter("log_level", Annotated[str, option], log_level))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _parameter(name: str, annotation: Any, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _start_logging(level: str, timestamps: bool) -> None:
    level = Checker(InputError).choice("--log-level", level.lower(), _LOG_LEVELS)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s" if timestamps else "%(message)s")
    for name in ("loopserve", "uvicorn"):
        logging.getLogger(name).setLevel(level.upper())
