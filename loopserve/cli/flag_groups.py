"""Lets commands share a dataclass of flags, which typer cannot do by itself."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, get_type_hints

import typer

Command = Callable[..., None]


def flag(text: str, *names: str, metavar: str | None = None) -> Any:
    """A field of a `FlagGroup`. None means that the user did not set it."""
    return field(default=None, metadata={"help": text, "names": names, "metavar": metavar})


@dataclass(frozen=True, kw_only=True)
class FlagGroup:
    target: ClassVar[type]
    """The dataclass that the flags set. `--help` shows its defaults."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def with_flags(*, omit: Collection[str] = (), **defaults: object) -> Callable[[Command], Command]:
    """Replaces each parameter that is annotated with a `FlagGroup` by that group's flags.

    `omit` names the fields that the command would not honour. `defaults` are the command's own, by field name.
    """

    def decorate(command: Command) -> Command:
        hints = get_type_hints(command, include_extras=True)
        groups = {name: hint for name, hint in hints.items() if isinstance(hint, type) and issubclass(hint, FlagGroup)}
        members = {name: [item.name for item in fields(group)] for name, group in groups.items()}
        if unknown := {*omit, *defaults}.difference(*members.values()):
            raise TypeError(f"{command.__name__} has no flags named {sorted(unknown)}")

        @functools.wraps(command)
        def run(**values: Any) -> None:
            built = {
                name: group(**{member: values.pop(member, defaults.get(member)) for member in members[name]})
                for name, group in groups.items()
            }
            command(**values, **built)

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name])
            for name, parameter in inspect.signature(command).parameters.items()
            if name not in groups
        ]
        for group in groups.values():
            parameters += [parameter for parameter in _parameters(group, defaults) if parameter.name not in omit]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameters(group: type[FlagGroup], defaults: dict[str, object]) -> list[inspect.Parameter]:
    hints, parameters = get_type_hints(group), []
    for item in fields(group):
        default = defaults.get(item.name, getattr(group.target, item.name, None))
        suffix = "" if default is None or isinstance(default, bool) else f" Default: {default}."
        option = typer.Option(
            *item.metadata["names"],
            help=item.metadata["help"] + suffix,
            metavar=item.metadata["metavar"],
            show_default=False,
        )
        parameters.append(
            inspect.Parameter(
                item.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=defaults.get(item.name),
                annotation=Annotated[hints[item.name], option],
            )
        )
    return parameters
