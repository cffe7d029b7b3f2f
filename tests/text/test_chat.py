import re

import pytest

from loopserve.errors import CheckpointError, InvalidRequestError
from loopserve.text.chat import ChatTemplate
from tests.text.samples import load

HELLO = [{"role": "user", "content": "Hi"}]
EACH = "{%% for m in messages %%}%s{%% endfor %%}"
TURNS = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% endif %}
{{ message.role }}: {% generation %}{{ message.content }}<|end|>{% endgeneration +%}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""


def test_rendering_follows_hugging_face_conventions(tmp_path):
    tokenizer = load(tmp_path, chat_template=TURNS, bos_token={"content": "<s>"})
    messages = [{"role": "skip", "content": "x"}, *HELLO]
    assert tokenizer.render_chat(messages) == "<s>\nuser: Hi<|end|>\nassistant:"
    assert tokenizer.render_chat(messages, add_generation_prompt=False) == "<s>\nuser: Hi<|end|>\n"


@pytest.mark.parametrize(
    ("template", "pattern"),
    [
        ("{{ value | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ value | tojson(indent=1, sort_keys=true) }}", '{\n "a": 1,\n "b": "<é>"\n}'),
        ("{{ strftime_now('%Y') }}", r"\d{4}"),
        ("{{ tools is none }} {{ pad_token }}.", r"True \."),
    ],
)
def test_what_templates_may_use(tmp_path, template, pattern):
    tokenizer = load(tmp_path, chat_template=template)
    assert re.fullmatch(pattern, tokenizer.render_chat(HELLO, chat_template_kwargs={"value": {"b": "<é>", "a": 1}}))


def test_text_parts_are_joined_in_a_copy(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "user", "content": parts, "name": "Ada"}, {"role": "assistant", "tool_calls": [{}]}]
    tokenizer = load(tmp_path, chat_template="{{ messages[0].name }}: {{ messages[0].content + messages[1].content }}")
    assert tokenizer.render_chat(messages) == "Ada: a\nb"
    assert messages[0]["content"] is parts


def test_the_template_file_wins_over_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffrom\r\nfile\r\n")
    assert load(tmp_path, chat_template="config").render_chat(HELLO) == "from\nfile"


def test_named_templates(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    tokenizer = load(tmp_path, chat_template=named)
    assert tokenizer.render_chat(HELLO) == "plain"
    assert tokenizer.render_chat(HELLO, chat_template_kwargs={"tools": [{}]}) == "tools"


@pytest.mark.parametrize("template", [7, ["text"], [{"name": "default"}]])
def test_a_misshapen_template_entry_is_refused(tmp_path, template):
    with pytest.raises(CheckpointError, match="chat_template in"):
        load(tmp_path, chat_template=template)


@pytest.mark.parametrize(
    ("messages", "extra", "message"),
    [
        ([], None, "at least one message"),
        ("Hi", None, "a list"),
        (["Hi"], None, r"messages\[0\] must be an object"),
        ([*HELLO, {"content": "x"}], None, r"messages\[1\].role"),
        ([{"role": "user"}], None, "content must be a string"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, r"content\[0\] must be a text part"),
        (HELLO, ["x"], "chat_template_kwargs must be"),
        (HELLO, {"messages": []}, "cannot set messages"),
    ],
)
def test_bad_requests_are_refused(tmp_path, messages, extra, message):
    with pytest.raises(InvalidRequestError, match=message):
        load(tmp_path, chat_template=TURNS).render_chat(messages, chat_template_kwargs=extra)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "refused the messages: roles must alternate"),
        ("\n{% if %}", "invalid at line 2"),
        ("{{ messages[0].content + 1 }}", "TypeError"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
    ],
)
def test_a_failing_template_spoils_only_chat(tmp_path, template, message):
    tokenizer = load(tmp_path, chat_template=template)
    assert tokenizer.decode(tokenizer.encode("ab")) == "ab"
    assert tokenizer.end_of_turn_ids == frozenset()
    with pytest.raises(InvalidRequestError, match=message):
        tokenizer.render_chat(HELLO)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS, {2}),
        (TURNS + "{{ eos_token }}", {2}),
        ("{% for m in messages %}{{ m.content }}{{ ' ' + eos_token if m.role != 'user' }}{% endfor %}", {1}),
        ("{% for m in messages %}<s>{{ m.role }} {{ m.content }}\n{% endfor %}", {0}),
        ("{% for m in messages %}{{ m.role }}: <s>{{ m.content }}\n{% endfor %}", set()),
        ("{{ messages[0].content }}<|end|>", set()),
    ],
)
def test_the_end_of_a_turn_is_read_from_the_template(tmp_path, template, expected):
    assert load(tmp_path, chat_template=template, eos_token="</s>").end_of_turn_ids == expected


@pytest.mark.parametrize("known", ["system", "developer"])
def test_a_developer_message_gets_the_role_that_the_template_knows(tmp_path, known):
    template = "{% for m in messages if m.role in ('user', 'KNOWN') %}{{ m.role }}: {{ m.content }}. {% endfor %}"
    tokenizer = load(tmp_path, chat_template=template.replace("KNOWN", known))
    messages = [{"role": "developer", "content": "Be brief"}, *HELLO]
    assert tokenizer.render_chat(messages) == f"{known}: Be brief. user: Hi. "
    assert messages[0]["role"] == "developer"


def test_a_role_must_be_a_usual_one_or_mean_something_to_the_template(tmp_path):
    messages = [*HELLO, {"role": "narrator", "content": "Dusk"}]
    for template in ("{{ m.role | title }} {{ m.content }}", "{{ m.content if m.role == 'narrator' }}"):
        assert "Dusk" in ChatTemplate(tmp_path, {}, {}, "assistant").render(messages, False, None, EACH % template)
    with pytest.raises(InvalidRequestError, match=r"messages\[1\].role must be system, .* got 'narrator'"):
        ChatTemplate(tmp_path, {}, {}, "assistant").render(messages, False, None, EACH % "{{ m.content }}")
