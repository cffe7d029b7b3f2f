"""Small chat templates in each format of a tool call, and tools with awkward schemas."""

import json

from loopserve.text.markers import CALL, END, MODEL, TEXT, THOUGHT, TURN_END
from tests.checkpoints import write_tiny_llama

_TURNS = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}"""
_LISTING = """{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}"""
_CALLS = {
    "hermes": """<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>""",
    "qwen3_xml": """<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>""",
    "llama3_json": """{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}""",
}
TEMPLATES = {name: _LISTING + _TURNS.replace("CALL", call) for name, call in _CALLS.items()}
NO_TOOLS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}assistant:"
TAGS = ("<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>", "<|python_tag|>")
BLOCK_TAGS = (MODEL, END, TEXT, THOUGHT, CALL, TURN_END, "<|message_user|>")
BLOCK_TEMPLATE = """\
{% macro block(header, marker, text) %}{{ header }}{{ marker }}{{ text }}<|end_message|>{% endmacro %}
{% if tools %}{{ block("<|message_user|>tools", "<|content_text|>", tools | tojson) }}{% endif %}
{% if reasoning_effort %}{{ block("<|message_user|>effort", "<|content_text|>", reasoning_effort) }}{% endif %}
{% for m in messages %}{% set header = "<|message_model|>" if m.role == "assistant" else "<|message_user|>" %}
{% if m.reasoning_content %}{{ block(header, "<|content_thinking|>", m.reasoning_content) }}{% endif %}
{% if m.content %}{{ block(header, "<|content_text|>", m.content) }}{% endif %}
{% for call in m.tool_calls or [] %}{% set body = {"name": call.function.name, "args": call.function.arguments} %}
{{ block(header ~ body.name, "<|content_invoke_tool_json|>", body | tojson(separators=(",", ":"))) }}{% endfor %}
{% if m.role == "assistant" %}<|content_model_end_sampling|>{% endif %}{% endfor %}"""
"""Replies are Inkling's blocks. As with Inkling 2, the model writes its first header itself."""


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name} | ({"parameters": parameters} if parameters else {})}


SHORT = {"type": "string", "maxLength": 6}
TOOLS = [
    tool("now"),
    tool(
        "weather",
        type="object",
        properties={"city": SHORT, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
        required=["city"],
    ),
    tool(
        "plan.trip",
        title="Trip",
        properties={
            "to": {"$ref": "#/$defs/Place"},
            "by": {"$ref": "#/$defs/Means", "default": "bus"},
            "a/b ~": {"anyOf": [SHORT | {"minLength": 5}, {"type": "null"}]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "either": {"enum": ["1", 1, True]},
            "back": {"$ref": "#/properties/code"},
        },
        required=["to", "by", "a/b ~", "either"],
        **{
            "$defs": {
                "Means": {"type": "string", "enum": ["bus", "1", ""]},
                "Place": {
                    "type": "object",
                    "properties": {"name": SHORT, "near": {"$ref": "#/$defs/Place"}},
                    "required": ["name"],
                    "additionalProperties": False,
                },
            }
        },
    ),
]
SCHEMAS = {own["function"]["name"]: own["function"].get("parameters", {"maxProperties": 0}) for own in TOOLS}


def write_tool_model(folder, tags=TAGS):
    """Random bytes. Ids 257 and up are `tags`, all of them special, and the default template knows no tools."""
    return with_tags(write_tiny_llama(folder), tags, NO_TOOLS)


def with_tags(folder, tags, template):
    text = (folder / "tokenizer.json").read_text(encoding="utf-8")
    for number, tag in enumerate(tags):
        text = text.replace(f"<|reserved_{number}|>", tag)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>", "chat_template": template}))
    return folder
