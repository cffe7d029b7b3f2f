"""Rewrites a JSON Schema: first without the keywords that forbid nothing, then around llguidance's gaps."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from loopserve.text import string_formats

Schema: TypeAlias = dict[str, Any]

_BY_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"}
    | {"contains", "minContains", "maxContains"},
    "object": {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"}
    | {"required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"},
}
_IN_PLACE = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_TYPE_OF = {keyword: kind for kind, keywords in _BY_TYPE.items() for keyword in keywords}
_TYPES = [*_BY_TYPE, "boolean", "null"]
STRUCTURE = frozenset(_BY_TYPE["array"] | _BY_TYPE["object"])
"""The keywords that limit arrays and objects."""
NUMERIC = frozenset(_BY_TYPE["number"])
ASSERTIONS = STRUCTURE | NUMERIC | _BY_TYPE["string"] | _IN_PLACE | {"type", "enum", "const"}
"""The keywords that limit a value. Any other key is a note."""

_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_DATA = ("const", "enum", "default", "example", "examples", "dependentRequired")
_COUNTS = {f"{bound}{what}" for bound in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_OLD_ITEM = re.compile(r"/items(?=/\d+(/|$))")
_MATCHES_ALL = re.compile(r"\^?(\.\*)?|(\.\*)?\$|\^?\[\\s\\S\]\*\$?")  # but "^.*$" forbids line breaks
_UNREACHABLE_COUNT = 2**31
_INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_EXACT = 2**53  # llguidance keeps numbers as doubles
_INT64 = 2**63  # and the whole part of a bound as 64 bits
_ANY_KEY = "^"  # an empty pattern would make llguidance's masks five times slower


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy in which `change` has had each subschema, the inner ones first. It may alter its argument."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy: Schema = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: rewritten(part, change) for name, part in value.items()}
        else:  # a `$ref` may point under any key
            copy[key] = value if key in _DATA or isinstance(value, str) else rewritten(value, change)
    return change(copy)


def target(schema: Mapping[str, Any], root: Any) -> Any:
    """What the schema's `$ref` points to, if that is a plain path in the same document. Otherwise None."""
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def simplified(schema: Mapping[str, Any]) -> Schema:
    """The same schema in draft 2020-12, with formats as patterns, and without keywords that forbid nothing."""
    has_old_ids = "draft-04" in str(schema.get("$schema"))

    def simplify(part: Schema) -> Schema:
        _modernise(part, has_old_ids)
        for key in [key for key in part.keys() & ASSERTIONS if _forbids_nothing(part, key)]:
            del part[key]
        _restate(part)
        return part

    try:
        copy: Schema = rewritten(dict(schema), simplify)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return copy


def _modernise(schema: Schema, has_old_ids: bool) -> None:
    for key in ("$schema", "$vocabulary", "$recursiveAnchor", "x-guidance"):  # the last holds llguidance's options
        schema.pop(key, None)
    if has_old_ids and isinstance(schema.get("id"), str):
        schema["$id"] = schema.pop("id")
    if isinstance(schema.get("$id"), str) and schema["$id"].startswith("#"):
        schema["$dynamicAnchor"] = schema.pop("$id")[1:]
    if isinstance(anchor := schema.pop("$dynamicAnchor", None), str) and "/" not in anchor and anchor:
        schema.setdefault("$anchor", anchor)
    more_items = schema.pop("additionalItems", None)  # which counts only after a list of items
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        schema |= {} if more_items is None else {"items": more_items}
    if isinstance(reference := schema.get("$ref"), str):
        schema["$ref"] = _OLD_ITEM.sub("/prefixItems", reference).replace("/additionalItems", "/items")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    for key in _COUNTS & schema.keys():
        if isinstance(schema[key], float) and schema[key].is_integer():
            schema[key] = int(schema[key])


def allows_all(schema: Any, of_type: str | None = None) -> bool:
    """For a simplified schema. With `of_type`, only values of that type count."""
    if not isinstance(schema, dict):
        return schema is True
    keywords = schema.keys() & ASSERTIONS
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        return any(allows_all(branch, of_type) for branch in schema["anyOf"])
    return not keywords or (keywords == {"type"} and of_type in types_of(schema))


def types_of(schema: Schema) -> list[Any]:
    """The types that the schema's own keywords leave, with integers as numbers."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if "type" not in schema and isinstance(values, list):
        names = [type_of(value) for value in values]
    else:
        names = given if isinstance(given := schema.get("type", _TYPES), list) else [given]
    return ["number" if name == "integer" else name for name in names]


def type_of(value: object) -> str:
    kinds = ((bool, "boolean"), (int | float, "number"), (str, "string"), (list, "array"), (dict, "object"))
    return next((name for kind, name in kinds if isinstance(value, kind)), "null")


def _forbids_nothing(schema: Schema, key: str) -> bool:
    value = schema[key]
    if key in _TYPE_OF and _TYPE_OF[key] not in types_of(schema):
        return True
    is_closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    match key, value:
        case ("minLength" | "minItems" | "minProperties", 0) | ("uniqueItems", False):
            return True
        case "pattern", str():
            return bool(_MATCHES_ALL.fullmatch(value))
        case "uniqueItems", True:
            return schema.get("maxItems") in (0, 1)
        case "maxProperties", int() if is_closed and isinstance(listed := schema.get("properties", {}), dict):
            return bool(value >= len(listed))
        case "maxLength" | "maxItems" | "maxProperties", int():
            return bool(value >= _UNREACHABLE_COUNT)
        case "format", str():
            return value not in string_formats.FORMATS and value not in string_formats.UNSUPPORTED
        case "propertyNames", {"enum": list(names)} if is_closed and isinstance(schema.get("properties"), dict):
            return all(name in names for name in schema["properties"]) and allows_all(
                {key: value[key] for key in value if key != "enum"}, "string"
            )
        case "propertyNames", _:
            return allows_all(value, "string")
        case "patternProperties", dict():
            return not value or (allows_all(schema.get("additionalProperties", True)) and _all_allow(value.values()))
        case "unevaluatedProperties", _:
            return allows_all(value) or "additionalProperties" in schema
        case "unevaluatedItems", _:
            return allows_all(value) or "items" in schema
        case "contains" | "minContains" | "maxContains", _:
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "dependencies" | "dependentRequired" | "dependentSchemas", dict():
            required = given if isinstance(given := schema.get("required"), list) else []
            return all(
                all(name in required for name in need) if isinstance(need, list) else allows_all(need, "object")
                for need in value.values()
            )
        case "if" | "then" | "else", _:
            condition = schema.get("if")
            branches = ["else"] if condition is False else ["then"] if allows_all(condition) else ["then", "else"]
            return condition is None or _all_allow(schema.get(branch, True) for branch in branches)
        case "not", _:
            shares_a_type = not isinstance(value, dict) or any(name in types_of(schema) for name in types_of(value))
            return value is False or not shares_a_type
    return False


def _all_allow(schemas: Any) -> bool:
    return all(map(allows_all, schemas))


def _restate(schema: Schema) -> None:
    """Replace keywords that llguidance lacks, or enforces only in part, by equivalent ones."""
    if "not" in schema and allows_all(schema["not"]):
        del schema["not"]
        schema["enum"] = []
    if allows_all(schema.get("contains")) and not schema.keys() & {"minContains", "maxContains", "unevaluatedItems"}:
        del schema["contains"]
        _also(schema, {"minItems": 1})
    if not schema.keys() & {*_IN_PLACE, "dependencies", "dependentSchemas", "contains"}:
        if "unevaluatedProperties" in schema:
            schema["additionalProperties"] = schema.pop("unevaluatedProperties")
        if "unevaluatedItems" in schema:
            schema["items"] = schema.pop("unevaluatedItems")
    if isinstance(name := schema.get("format"), str) and name in string_formats.FORMATS:
        del schema["format"]
        pattern = f"^(?:{string_formats.FORMATS[name]})$"
        if schema.setdefault("pattern", pattern) != pattern:
            _also(schema, {"pattern": pattern})


def _also(schema: Schema, condition: Schema) -> None:
    if isinstance(conditions := schema.get("allOf", []), list):
        schema["allOf"] = [*conditions, condition]


def enforceable(schema: Any) -> Any:
    """A simplified schema as llguidance is to get it. Raises `ValueError` if it would allow other values then."""
    if schema.get("enum") == []:
        raise ValueError('it allows no value, because its "not" covers all or its "enum" is empty')
    keywords: set[str] = set()

    def fit(part: Schema) -> Schema:
        keywords.update(part)
        _check_least_properties(part)
        for key in part.keys() & ("const", "enum"):
            _check_exact(part[key])
        _fit_bounds(part)
        return part

    try:
        copy = rewritten(schema, fit)
        # llguidance cannot combine these with a further pattern, so the validator alone guards such a schema's keys.
        if keywords.isdisjoint(("patternProperties", "minProperties", "maxProperties")):
            return rewritten(copy, _without_escaped_keys)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return copy


def _without_escaped_keys(schema: Schema) -> Schema:
    r"""llguidance takes "\u0061" for another key than "a", but allows no such escape in a key that has a pattern."""
    if (schema.get("properties") or schema.get("required")) and schema.get("additionalProperties") is not False:
        _also(schema, {"patternProperties": {_ANY_KEY: True}, "additionalProperties": False})
    return schema


def _fit_bounds(schema: Schema) -> None:
    for key in schema.keys() & _INWARD:
        bound, inward = schema[key], _INWARD[key]
        if type(bound) not in (int, float) or abs(bound) < _EXACT:
            continue
        if abs(bound) > _INT64 and (bound < 0) == (inward > 0):
            if schema.get("type") != "integer":  # such as the largest float, which is left to the validator
                del schema[key]
                continue
            bound = _INT64 if inward < 0 else -_INT64
        if isinstance(bound, int) and abs(bound) <= _INT64:
            schema[key] = int(math.nextafter(bound, inward))  # the nearest double may lie outside the bound


def _check_least_properties(schema: Schema) -> None:
    """llguidance counts a key that is not listed each time that it comes."""
    least, required = schema.get("minProperties"), schema.get("required", [])
    if not (isinstance(least, int) and isinstance(required, list)):
        return
    is_closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    if least > len(required) + 1 and not is_closed:
        raise ValueError(f"minProperties {least} cannot be enforced, because a model could repeat a key to reach it")


def _check_exact(value: object) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(item)
    elif isinstance(value, int) and abs(value) > _EXACT:
        raise ValueError(f"an integer beyond 2**53 in const or enum would be rounded: write {value} as a string")
