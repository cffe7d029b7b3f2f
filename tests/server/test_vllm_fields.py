"""Fields that clients of vLLM's server send."""

import json
import shutil

import pytest

from loopserve import SamplingParams
from tests.checkpoints import DEMO
from tests.server.harness import SUM, WORKING, events

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
IDS, MESSAGES = "/inference/v1/generate", [{"role": "user", "content": SUM}]
TEMPLATE = "{{ reasoning_effort }}{{ enable_thinking }}{% for m in messages %}{{ m.content }};{% endfor %}"


def test_prompt_logprobs_are_those_of_the_python_api(demo, make_llm):
    wanted = make_llm().generate(SUM, SamplingParams(max_tokens=1, prompt_logprobs=2))[0].prompt_logprobs
    body = {"prompt": SUM, "prompt_logprobs": 2, "n": 2}
    for choice in demo.post(TEXT, body).json["choices"]:
        first, *rest = choice["prompt_logprobs"]
        assert first is None and choice["logprobs"] is None
        for found, scores in zip(rest, wanted[1:], strict=True):
            assert list(found) == list(map(str, scores))
            assert [entry["logprob"] for entry in found.values()] == pytest.approx(
                [entry.logprob for entry in scores.values()], abs=1e-4
            )
    assert demo.post(TEXT, body | {"stream": True}).error["param"] == "prompt_logprobs"
    assert demo.post(TEXT, {"prompt": [49] * 2000, "prompt_logprobs": 20, "n": 1024}).status == 400


def test_chat_fields_reach_the_template(serve):
    server = serve(engine={"chat_template": TEMPLATE})

    def prompt(**fields):
        body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "return_token_ids": True}
        return bytes(server.post(CHAT, body | fields).json["choices"][0]["prompt_token_ids"]).decode()

    assert [prompt(), prompt(reasoning_effort="high"), prompt(reasoning_effort="none")] == [
        "hi;",
        "highTruehi;",
        "noneFalsehi;",
    ]
    tokens = server.control("/tokenize", {"messages": [{"role": "user", "content": "hi"}], "reasoning_effort": "high"})
    assert bytes(tokens["tokens"]) == b"highTruehi;"
    assert prompt(continue_final_message=True, add_generation_prompt=False) == "hi"


def test_the_checkpoints_defaults_give_way_to_the_body(serve, tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 1000, "top_k": 1}))
    server, body = serve(folder, engine={"generation_config": "auto"}), {"prompt": SUM, "seed": 1}
    assert server.post(TEXT, body).json["choices"][0]["text"] == WORKING
    assert server.post(TEXT, body | {"top_k": 0}).json["choices"][0]["text"] != WORKING
    assert server.post(TEXT, body | {"allowed_token_ids": [55], "min_tokens": 2}).json["choices"][0]["text"] == "7" * 16


def test_a_model_answers_to_each_of_its_names(serve):
    server = serve(served_model_name="a", served_model_alias=["b/c", "a"])
    assert [card.id for card in server.client.models.list()] == ["a", "b/c"]
    assert server.get("/v1/models/b/c").json["id"] == "b/c"
    answers = [server.post("/v1/completions", {"model": name, "prompt": "1", "max_tokens": 1}) for name in ("b/c", "d")]
    assert (answers[0].json["model"], answers[1].status) == ("a", 404)


def test_the_card_tells_the_demo_under_any_name(serve, byte_model, tmp_path):
    copy = shutil.copytree(DEMO, tmp_path / "model")
    for model, name, is_demo in (("demo", "a", True), (copy, "a", True), (byte_model, "demo", False)):
        card = serve(model, served_model_name=name).get(f"/v1/models/{name}").json
        assert (card["is_demo"], card["root"], card["parent"]) == (is_demo, str(model), None)


def test_the_card_has_the_limit_on_logprobs(serve):
    server = serve(engine={"max_logprobs": 2})
    assert server.get("/v1/models/demo").json["max_logprobs"] == 2
    assert [server.post(TEXT, {"prompt": SUM, "logprobs": count}).status for count in (2, 3)] == [200, 400]


def test_a_prompt_past_the_context_has_openais_code(demo):
    assert demo.post(TEXT, {"prompt": "1" * 3000}).error["code"] == "context_length_exceeded"


def test_what_is_said_of_a_chats_prompt_stands_beside_the_choices(demo):
    body, names = (
        {"messages": MESSAGES, "max_tokens": 2, "n": 2},
        ("prompt_token_ids", "prompt_logprobs", "prompt_text"),
    )
    assert [demo.post(CHAT, body).json[name] for name in names] == [None] * 3
    scores = demo.post(TEXT, {"prompt": SUM, "prompt_logprobs": 1, "n": 2}).json["choices"][0]["prompt_logprobs"]
    body |= {"return_token_ids": True, "prompt_logprobs": 1, "return_prompt_text": True}
    first, *rest = events(demo.post(CHAT, body | {"stream": True}).data)
    for answer in (demo.post(CHAT, body).json, first):
        assert (answer["prompt_token_ids"], answer["prompt_text"]) == (list(SUM.encode()), SUM)
        assert [entry and list(entry) for entry in answer["prompt_logprobs"]] == [
            each and list(each) for each in scores
        ]
    assert not any(name in chunk for chunk in rest for name in names)


def test_the_route_for_ids_gives_its_prompt_and_ranks(demo):
    body = {"token_ids": [49, 43], "return_token_ids": True, "sampling_params": {"max_tokens": 2, "logprobs": 2}}
    first, *rest = events(demo.post(IDS, body | {"stream": True}).data)
    for answer in (demo.post(IDS, body).json, first):
        assert (answer["prompt_token_ids"], answer["output_mode"]) == ([49, 43], "tokens")
        assert [top["rank"] for top in answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]] == [1, 2]
    assert not any("prompt_token_ids" in chunk for chunk in rest)


def test_trls_client_reads_each_route(demo, monkeypatch):
    module = pytest.importorskip("trl.generation.vllm_client")
    monkeypatch.setattr(module, "is_vllm_available", lambda: True)  # which only its transfer of weights needs
    client, ids = module.VLLMClient(demo.url), list(SUM.encode())
    settings = {"n": 2, "temperature": 0, "max_tokens": 3}
    with client.session:
        chat, text = client.chat([MESSAGES], **settings), client.generate([SUM], **settings)
        tokens = client.generate([ids], features=[None], **settings)
    for found in (chat, text, tokens):
        assert (found["prompt_ids"], found["completion_ids"]) == ([ids], [list(b"245")] * 2)
        assert found["logprob_token_ids"][0] == [[token] for token in b"245"]


def test_the_checkpoints_settings_fill_what_each_route_leaves_out_or_null(serve, tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    stated = {"do_sample": False, "temperature": 1000, "max_new_tokens": 5, "min_new_tokens": 4}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    server = serve(folder)

    def text(path, settings):
        if path == IDS:
            answer = server.control(IDS, {"token_ids": list(SUM.encode()), "sampling_params": settings})
            return bytes(answer["choices"][0]["token_ids"]).decode()
        if path == "/v1/responses":
            return server.control(path, {"input": SUM} | settings)["output"][0]["content"][0]["text"]
        (choice,) = server.control(path, ({"prompt": SUM} if path == TEXT else {"messages": MESSAGES}) | settings)[
            "choices"
        ]
        return choice["text"] if path == TEXT else choice["message"]["content"]

    for path, length in (
        *((path, "max_tokens") for path in (TEXT, CHAT, IDS)),
        (CHAT, "max_completion_tokens"),
        ("/v1/responses", "max_output_tokens"),
    ):
        found = [
            text(path, settings) for settings in ({}, {length: None, "temperature": None}, {length: 7}, {length: 2})
        ]
        assert found == [WORKING[:5], WORKING[:5], WORKING[:7], WORKING[:2]], path
    assert text(TEXT, {"echo": True, "max_tokens": 0}) == SUM
    assert text(TEXT, {"completion": WORKING}) == WORKING


def test_the_servers_seed_repeats_its_samples_and_minus_one_is_no_seed(serve):
    def samples(server, **fields):
        body = {"prompt": SUM, "temperature": 100, "max_tokens": 8, "ignore_eos": True} | fields
        return [server.control(TEXT, body)["choices"][0]["text"] for _ in range(2)]

    first, second = serve(engine={"seed": 7}), serve(engine={"seed": 7})
    one, two = samples(first)
    assert one != two and samples(second, seed=-1) == [one, two]
    assert len({*samples(first, seed=3), *samples(second, seed=3)}) == 1


def test_a_choice_has_null_for_the_ids_and_scores_that_were_not_asked_for(demo):
    choice = demo.complete(SUM).choices[0]
    assert (choice.token_ids, choice.prompt_token_ids, choice.prompt_logprobs) == (None, None, None)
    assert demo.chat(SUM).choices[0].token_ids is None


def test_sleep_takes_and_gives_vllms_fields(serve):
    server = serve(enable_control=True)
    assert server.control("/sleep?reset_connector=true") == {"is_sleeping": True, "status": "sleeping", "level": 1}
    assert server.control("/wake_up") == {"is_sleeping": False, "status": "awake", "tags": None}
