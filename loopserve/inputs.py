"""The mapping forms of a prompt, under the names that scripts for vLLM import."""

from typing import NotRequired, TypedDict

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
"""The roles of OpenAI's messages. A chat template may know others."""


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """Text to show for the prompt. It is not tokenised."""
    prompt_exit_depths: NotRequired[list[int]]
    """For each token, its entry of `exit_depths` if the model generated it, and 0 if it was given."""
    end_of_turn_ids: NotRequired[list[int]]
    """In the continuation of a chat, the token that ends a reply, unless that is an EOS."""
    cache_salt: NotRequired[str]
