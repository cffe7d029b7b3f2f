"""Typed control tokens, through the Python API and over HTTP."""

import shutil

import tokenizers

from loopserve import SamplingParams
from tests.checkpoints import DEMO

CHAT, TYPED = "/v1/chat/completions", "a<|reserved_0|>"
MESSAGES = [{"role": "user", "content": TYPED}]
TEMPLATE = "<|reserved_0|>{{ messages[0].content }}"
AS_TEXT, AS_TOKEN = [257, *TYPED.encode()], [257, ord("a"), 257]


def test_python(make_llm):
    llm, params = make_llm(), SamplingParams(max_tokens=1)
    for switch, wanted in (({}, AS_TEXT), ({"allow_control_tokens": True}, AS_TOKEN)):
        options = {"chat_template": TEMPLATE, **switch}
        for (output,) in (
            llm.chat(MESSAGES, params, **options),
            llm.generate({"messages": MESSAGES, **options}, params),
        ):
            assert (output.prompt, output.prompt_token_ids) == (f"<|reserved_0|>{TYPED}", wanted)


def test_http(serve, tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("B $A", special_tokens=[("B", 258)])
    backend.save(str(folder / "tokenizer.json"))
    server = serve(folder, engine={"chat_template": TEMPLATE})
    for fields, wanted in (
        ({}, AS_TEXT),
        ({"allow_control_tokens": True}, AS_TOKEN),
        ({"add_special_tokens": True}, [258, *AS_TEXT]),
    ):
        body = {"messages": MESSAGES, **fields}
        assert server.post("/tokenize", body).json["tokens"] == wanted
        reply = server.post(CHAT, body | {"max_tokens": 1, "return_token_ids": True})
        assert reply.json["choices"][0]["prompt_token_ids"] == wanted
