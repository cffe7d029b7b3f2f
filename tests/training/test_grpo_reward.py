"""The reward of the GRPO example, on a file of prompts and answers."""

from dataclasses import replace


def test_only_a_whole_right_answer_is_rewarded(example, make_llm, tmp_path):
    data = tmp_path / "data.csv"
    data.write_text('prompt,answer,n\n"Q: ż\nA: 4\nQ: 3/4\nA:",0.75,many\n', encoding="cp1250")
    tasks, llm = example("grpo_tasks"), make_llm()
    args = example("grpo").parse(["--data", str(data), "--encoding", "cp1250", "--ignore-column", "n"])
    (problem,) = tasks.Rows(tasks.read_rows(args), llm, args).draw(1, 0, None)
    rewards = {" 3/4": 1, " 3/4\nQ: 1+1": 1, "<think>2</think>3/4": 1, "<think>3/4": 0, " 1/0.75": 0}
    rewards[" 3/4 is where we might start"] = 0  # cut off at 24 tokens
    settings = [replace(problem.params, max_tokens=24, structured_outputs={"choice": [text]}) for text in rewards]
    outputs = tasks.answer(llm, [problem] * len(rewards), settings)
    assert "ż" in problem.prompt and [problem.reward(output.outputs[0]) for output in outputs] == [*rewards.values()]
