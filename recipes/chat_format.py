"""How a conversation is written for a model whose own chat template is missing, or takes no system prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

# A run's provenance names one, so that its usage examples can ask the model as the run did.
ChatFormat = Literal["own", "own, with no system turn", "plain"]

# For base models, which have read many dialogues in this form. The end-of-text token is what a warm start teaches.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ '' if loop.first else '\\n\\n' }}"
    "{{ {'user': 'User: ', 'assistant': 'Assistant: '}.get(m.role, '') + m.content }}{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt else eos_token }}"
)
# A base model seldom ends its text. It goes on to write the next turn, so its reply ends there.
NEXT_TURN = "\nUser:"


def without_system_turns(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Their text joins the user's. Templates with no such turn also insist that user and assistant alternate."""
    turns: list[dict[str, Any]] = []
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        if role == "user" and turns and turns[-1]["role"] == "user":
            turns[-1]["content"] += f"\n\n{message['content']}"
        else:
            turns.append({**message, "role": role})
    return turns
