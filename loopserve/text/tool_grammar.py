"""The Lark grammar of a reply that may call tools, in llguidance's dialect."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from loopserve.errors import InvalidRequestError, blaming
from loopserve.text.bare_strings import ANY, SOME, either
from loopserve.text.json_schema import Schema, rewritten
from loopserve.text.lark_rules import Rules, moved
from loopserve.text.markers import CALL, END, MODEL, TEXT
from loopserve.text.python_literals import PythonLiterals
from loopserve.text.tool_formats import OPEN, PARAMETER_END, PYTHON_TAG, BlockJson, LlamaJson, Xml
from loopserve.text.tool_values import Parameter
from loopserve.text.tools import ToolUse
from loopserve.text.validation import json_string as _literal

_TAG = PARAMETER_END.removeprefix("\n")
_OTHER_LINES = "|".join(rf"{_TAG[:at]}([^\n{char}].*)?" for at, char in enumerate(_TAG)).replace("/", r"\/")
_WITHOUT_END = rf"/.*(\n({_OTHER_LINES}))*/"
"""Text without a parameter's closing tag. Beside a limit on the length, Lark's negation would cost too much."""
_UNLIKE = {  # each type's first characters, and what may follow them in a string that is to look unlike that type
    "number": (r"0-9\-", r"[0-9.eE+\-]*([^0-9.eE+\-\n].*)?"),
    "array": (r"\[", r"""([^\[\]{"'0-9tfnTFN\-].*)?"""),
    "object": ("{", r"""([^"'}].*)?"""),
}


@blaming("tools")
def tool_grammar(
    use: ToolUse, tag_ids: Mapping[str, int], answer: Schema | None = None, continues: bool = False
) -> str:
    """`tag_ids` has the format's tags that are tokens. `answer`, simplified, is for a reply that calls no tool.

    `continues` says that the prompt ends inside the reply's text.
    """
    writer = _Writer(use, tag_ids)
    with _blamed("beside tools"):
        if use.calls_in_blocks:
            return writer.rules.grammar(writer.blocks(answer, continues))
        return writer.rules.grammar(
            writer.llama(answer) if isinstance(use.format, LlamaJson) else writer.tagged(answer)
        )


@contextmanager
def _blamed(where: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except RecursionError:
        raise InvalidRequestError("tools are nested too deeply") from None
    except (ValueError, TypeError, AttributeError) as error:  # the last two for a keyword with a value of another type
        raise InvalidRequestError(f"{where}, the JSON schema is invalid or not supported: {error}") from None


class _Writer:
    def __init__(self, use: ToolUse, tag_ids: Mapping[str, int]) -> None:
        self._use, self._format, self._tag_ids = use, use.format, tag_ids
        self.rules = Rules()

    def tagged(self, answer: Schema | None) -> str:
        use, rules, tag = self._use, self.rules, _literal(OPEN)
        if not use.may_call:
            return self._text_without_calls()
        gaps = either([opener.removeprefix(OPEN) for opener in self._format.openers])
        bodies = " | ".join(f"{_literal(self._format.header(name))} {self._arguments(name)}" for name in use.schemas)
        closers = " | ".join(map(self._with_tokens, self._format.closers))
        call = rules.add(f"{gaps} ({bodies}) ({closers})")
        opener = self._with_tokens(OPEN)
        calls = call + f" (SPACE? {opener} {call})*" * use.allows_many + " SPACE?"
        if use.choice == "required":
            return f"SPACE? {opener} {calls}"
        if answer is not None:
            return f"SPACE? ({opener} {calls} | {rules.json(answer)})"
        # A model can also spell the tag with other tokens, which reads the same and so must start a call too.
        spelt = rules.add(f"ANY {tag}", options="[lazy]")
        return f"SOME? | ({spelt}{f' | SOME? {opener}' * (OPEN in self._tag_ids)}) {calls}"

    def llama(self, answer: Schema | None) -> str:
        use, rules = self._use, self.rules
        tag = f"<[{self._tag_ids[PYTHON_TAG]}]>" if PYTHON_TAG in self._tag_ids else _literal(PYTHON_TAG)
        heads = {name: f'{{"name": "{name}"' for name in use.schemas}
        text = rules.add(rf"SOME & ~(/\s*/ {either([PYTHON_TAG, *heads.values()])} ANY)", "TEXT")
        if not use.may_call:
            return f"{text}?"
        rests = {
            name: rules.add(f'{_literal(self._format.header(name).removeprefix(head))} {self._arguments(name)} "}}"')
            for name, head in heads.items()
        }
        call = rules.add(" | ".join(f"{_literal(heads[name])} {rest}" for name, rest in rests.items()))
        more = f" ({_literal(self._format.separator)} {call})*" * use.allows_many
        if use.choice == "required":
            return f"SPACE? {tag}? {call}{more}"
        if answer is None:
            # The lexer never backs up, so white space must be in the lexeme that competes with the text.
            firsts = (f"{rules.add(f'SPACE? {_literal(heads[name])}', 'HEAD')} {rest}" for name, rest in rests.items())
            return f"{text}? | ({' | '.join(firsts)} | {tag} {call}){more}"
        # For the same reason, a call that competes with a JSON answer must be JSON throughout.
        if isinstance(properties := answer.get("properties", {}), dict) and "parameters" not in properties:
            answer = answer | {"properties": properties | {"parameters": False}}  # or it could pass for a call
        whole = " | ".join(rules.json(_call_schema(name, schema)) for name, schema in use.schemas.items())
        return f"SPACE? ({tag}? ({whole}){more} | {rules.json(answer)})"

    def blocks(self, answer: Schema | None, continues: bool) -> str:
        """The first block's `MODEL` is optional, since some templates have written it."""
        use, rules, form = self._use, self.rules, self._format
        if missing := [tag for tag in form.tags if tag not in self._tag_ids]:
            raise InvalidRequestError(f"tools cannot be called in Inkling's format: the tokenizer lacks {missing[0]}")
        model, text, invoke, end = map(self._with_tokens, (MODEL, TEXT, CALL, END))
        bodies = (
            f"{_literal(name)} {invoke} {_literal(form.header(name))} {self._arguments(name)}" for name in use.schemas
        )
        call = rules.add(f'({" | ".join(bodies)}) "}}" {end}')
        calls = call + f" ({model} {call})*" * use.allows_many
        only_calls, opening = (f"{end} {model} {calls}", "") if continues else (f"{model}? {calls}", f"{model}? {text}")
        if use.choice == "required":
            return only_calls
        if answer is not None:
            return f"{only_calls} | {opening} {rules.json(answer)} {end}?"
        return f"{only_calls} | {opening} {self._text_without_calls()} ({end} ({model} {calls})?)?"

    def _text_without_calls(self) -> str:
        return self.rules.add(f"SOME & ~(ANY {_literal(OPEN)} ANY)", "TEXT") + "?"

    def _with_tokens(self, text: str) -> str:
        """Text that may end with a tag. One that is a token must be named by its id: no string matches it."""
        for tag, token in self._tag_ids.items():
            if text.endswith(tag):
                return f"{_literal(text.removesuffix(tag))} <[{token}]>" if text != tag else f"<[{token}]>"
        return _literal(text)

    def _arguments(self, name: str) -> str:
        schema = self._use.schemas[name]
        with _blamed(f"tools: in the parameters of {name!r}"):
            if isinstance(self._format, BlockJson):
                return self.rules.json(rewritten(schema, _with_sorted_properties), is_compact=True)
            return self._xml_arguments(name, schema) if isinstance(self._format, Xml) else self.rules.json(schema)

    def _xml_arguments(self, name: str, schema: Schema) -> str:
        parameters, written = self._use.xml_parameters[name], []
        literals = PythonLiterals(self.rules, schema, f"python_{[*self._use.schemas].index(name)}")
        for key, parameter in parameters.items():
            if not (value := self._value(parameter, literals)):
                if parameter.is_required:
                    raise ValueError(f"no value is valid for {key!r}, which is required")
            elif key is None:
                listed = either([other for other in parameters if other is not None] or [""])
                before, after = map(_literal, Xml.parameter("\0").split("\0"))
                opener = self.rules.add(rf"{before} (/[^\n>]+/ & ~{listed}) {after}", "OPENER")
                written.append(f"({opener} ({value}))*")
            else:
                written.append(f"({_literal(Xml.parameter(key))} ({value})){'' if parameter.is_required else '?'}")
        return " ".join(written)

    def _value(self, parameter: Parameter, literals: PythonLiterals) -> str:
        """An XML parameter's value, with its closing tag. Any bare text also covers the other types."""
        end, strings, bare, others = _literal(PARAMETER_END), parameter.strings, [], []
        if strings == ANY:
            return self.rules.add(f"ANY {end}", options="[lazy]")
        if strings is not None:
            bare.append(f"{strings} & {_WITHOUT_END}" + _unlike(parameter.types) * (strings != SOME))
        if parameter.words:
            bare.append(either([*parameter.words]))
        if parameter.types:
            types = None if strings is None else sorted(parameter.types)
            others.append(self.rules.json_part(parameter.root, parameter.schema, parameter.pointer, types))
        if parameter.takes_python:
            others += literals.containers(parameter.schema, parameter.pointer)
        options = [self.rules.add(f"({' | '.join(bare)}) {end}", options="[lazy]")] if bare else []
        return " | ".join(options + [f"{other} {end}" for other in others])


def _with_sorted_properties(schema: Schema) -> Schema:
    """The grammar fixes their order, and Inkling has learned to write them sorted."""
    properties = schema.get("properties")
    return schema | {"properties": dict(sorted(properties.items()))} if isinstance(properties, dict) else schema


def _unlike(types: Collection[str]) -> str:
    """A condition on limited strings. The lexer never backs up, so it would hold those types to the same limits."""
    if not (starts := [start for kind, start in _UNLIKE.items() if kind in types]):
        return ""
    others = f"[^{''.join(first for first, _ in starts)}].*"
    return f" & /(?s:{'|'.join([others, *(f'[{first}]{rest}' for first, rest in starts)])})?/"


def _call_schema(name: str, schema: Schema) -> Schema:
    properties = {"name": {"const": name}, "parameters": moved(schema, "/properties/parameters")}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
