"""An agent that answers a question with two tools, through a running server and OpenAI's SDK.

    loopserve serve HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/tool_agent.py "What is the weather in Oslo?"

Each turn requires a call, and the agent ends by calling `answer`. So it also runs with a model that was never trained
to call tools, like this one, whose choices are poor but always valid.
"""

import argparse
from typing import Any, Literal

import openai
from pydantic import BaseModel, Field

WEATHER = {"Oslo": "snow, -3 C", "Rome": "sun, 24 C", "Lima": "fog, 17 C"}


class GetWeather(BaseModel):
    """Get the current weather in a city."""

    city: Literal["Oslo", "Rome", "Lima"]

    def run(self) -> str:
        return f"The weather in {self.city}: {WEATHER[self.city]}"


class Multiply(BaseModel):
    """Multiply two whole numbers."""

    a: int = Field(ge=-(10**9), le=10**9)
    b: int = Field(ge=-(10**9), le=10**9)

    def run(self) -> str:
        return f"{self.a} times {self.b} is {self.a * self.b}"


class Answer(BaseModel):
    """Give the final answer to the user."""

    text: str = Field(max_length=100)


TOOLS: dict[str, type[GetWeather | Multiply | Answer]] = {
    "get_weather": GetWeather,
    "multiply": Multiply,
    "answer": Answer,
}


def ask(client: openai.OpenAI, question: str, max_steps: int) -> str:
    model = client.models.list().data[0].id
    messages: list[Any] = [{"role": "user", "content": question}]
    for step in range(max_steps + 1):
        # The first step must look something up, and the last must answer.
        names = ["answer"] if step == max_steps else [name for name in TOOLS if step or name != "answer"]
        (choice,) = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[openai.pydantic_function_tool(TOOLS[name], name=name) for name in names],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
        ).choices
        calls: Any = choice.message.tool_calls
        if choice.finish_reason != "tool_calls":
            raise SystemExit(f"The call was cut: {choice.finish_reason}")
        function = calls[0].function
        print(f"{function.name}({function.arguments})")
        action = TOOLS[function.name].model_validate_json(function.arguments)
        if isinstance(action, Answer):
            return action.text
        messages.append({"role": "assistant", "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": calls[0].id, "content": action.run()})
    raise AssertionError("the last step can only answer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What is the weather in Oslo?")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--max-steps", type=int, default=2, help="calls before it must answer")
    arguments = parser.parse_args()
    if arguments.max_steps < 0:
        parser.error("--max-steps cannot be negative")
    with openai.OpenAI(base_url=arguments.base_url, api_key=arguments.api_key) as client:
        try:
            print(ask(client, arguments.question, arguments.max_steps))
        except openai.APIError as error:
            raise SystemExit(f"{arguments.base_url}: {error}") from None


if __name__ == "__main__":
    main()
