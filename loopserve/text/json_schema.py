"""JSON Schema's keywords, and the uses of them that llguidance accepts but does not enforce exactly."""

import math
from typing import Any

NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
"""The keywords whose own keys are names, and no keywords."""
ASSERTIONS = frozenset(
    {"type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not"}
    | {"if", "then", "else", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "pattern", "format", "items", "prefixItems", "additionalItems", "unevaluatedItems"}
    | {"minItems", "maxItems", "uniqueItems", "contains", "minContains", "maxContains", "properties", "required"}
    | {"patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames", "minProperties"}
    | {"maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
)
"""The keywords that limit a value. Any other key is a note."""

_DATA = ("const", "enum", "default", "examples")
_INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_EXACT = 2**53  # llguidance keeps numbers as doubles
_INT64 = 2**63  # and an integer's bounds as 64 bits


def enforceable(schema: Any) -> Any:
    """A copy under which llguidance allows only what the schema does. Raises `ValueError` if there is none."""
    try:
        return _copy(schema)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _copy(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_copy(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    _check_least_properties(schema)
    _check_exact([schema.get("const"), schema.get("enum")])
    copy: dict[str, Any] = {}
    for key, value in schema.items():
        if key in NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: _copy(own) for name, own in value.items()}
        elif key in _INWARD and isinstance(value, int) and _EXACT <= abs(value) <= _INT64:
            copy[key] = int(math.nextafter(value, _INWARD[key]))  # the nearest double may lie outside the bound
        else:
            copy[key] = value if key in _DATA else _copy(value)
    return copy


def _check_least_properties(schema: dict[str, Any]) -> None:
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
