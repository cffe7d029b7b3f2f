"""Reads the YAML file of vLLM's --config, whose keys are the names of a command's flags."""

import json
import reprlib
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer
import yaml

from loopserve.batch.text_files import file_name, read_text
from loopserve.errors import InputError


def read_config_file(path: Path, ctx: Any, lists: Collection[str]) -> dict[str, Any]:
    """The values for the command of `ctx`, by parameter. Those in `lists` are lists of text if the file has a list.

    A scalar is read as the flag reads its text. YAML's own types would make 738 of `12:18`, and 83 of the key `0123`.
    """
    flags = {
        flag.lstrip("-"): (parameter, flag in parameter.secondary_opts)
        for parameter in ctx.command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("-") and parameter.name != "config"
    }
    values: dict[str, Any] = {}
    for key, node in _entries(path):
        try:
            name = key.value.replace("_", "-").lstrip("-") if isinstance(key, yaml.ScalarNode) else ""
            if name not in flags:
                hint = "".join(f". Did you mean {close}?" for close in get_close_matches(name, flags, 1))
                raise InputError(f"there is no option {reprlib.repr(name)}{hint}")
            parameter, is_negation = flags[name]
            if parameter.name in values:
                raise InputError(f"{name} is set twice")
            value = _value(name, node, parameter, ctx, parameter.multiple or parameter.name in lists)
            values[parameter.name] = (False if value else None) if is_negation else value
        except InputError as error:
            raise InputError(f"{file_name(path)}, line {key.start_mark.line + 1}: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def _entries(path: Path) -> list[tuple[Any, Any]]:
    name = file_name(path)
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold the API key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{name}, line {line}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(root, yaml.MappingNode):  # an empty file would start the demo, without a key
        raise InputError(f"{name} must have a line for each flag, as in `port: 8000`")
    return list(root.value)


def _value(name: str, node: Any, parameter: Any, ctx: Any, takes_list: bool) -> Any:
    if node.tag.endswith(":null"):
        if not node.value:  # such as a key that a template has not filled in
            raise InputError(f"{name} has no value. For its default, write null or remove the line")
        return None
    if isinstance(node, yaml.SequenceNode) and takes_list:
        if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
            raise InputError(f"{name} must be a list of plain values")
        return [item.value for item in node.value] or None
    if isinstance(node, yaml.ScalarNode):
        text = node.value
    elif parameter.metavar == "JSON" or parameter.hidden:  # some of vLLM's hidden flags take JSON too
        try:
            text = json.dumps(yaml.constructor.SafeConstructor().construct_document(node))
        except (yaml.YAMLError, TypeError, ValueError, RecursionError):
            raise InputError(f"{name} may hold only what JSON can") from None
    else:
        raise InputError(f"{name} takes one plain value, not a {node.id}")
    try:
        return parameter.process_value(ctx, [text] if parameter.multiple else text)
    except typer.BadParameter as error:
        raise InputError(f"{name}: {error.message}") from None
