"""The only code that turns messages into tokens, and tokens into messages. Messages and tools have OpenAI's shape."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import add_response_schema, parse_response, supports_tool_calling

from environments.episodes import Message
from environments.graders.grade import with_system_prompt
from environments.graders.reading import END_OF_THINKING, THINKING
from recipes.definition import Prompt

_REPLY = "HELDOUT-REPLY"
# Enough for the tag and the line breaks after it, even at a token for each character.
_TAG_TOKENS = 12
_QUESTION = Message(role="user", content="")

Json = Mapping[str, Any]

# For chat templates that do not know tools. It is the form that Hermes and Qwen models use.
_TOOL_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n"
    'To call one, write:\n<tool_call>\n{{"name": NAME, "arguments": {{...}}}}\n</tool_call>'
)
_CALL = re.compile(r"\n?<tool_call>(.*?)</tool_call>", re.DOTALL)


@dataclass(frozen=True)
class Chat:
    tokenizer: PreTrainedTokenizerBase
    prompt: Prompt

    def opening(self, messages: Sequence[Message]) -> list[Message]:
        return with_system_prompt(messages, self.prompt.system)

    def prompt_ids(self, messages: Sequence[Json], tools: Sequence[Json] = ()) -> list[int]:
        return self._encode(self._render(messages, tools))

    def bridge_ids(self, last_sampled: int, messages: Sequence[Json]) -> list[int]:
        """From the end of a reply to the start of the next. Earlier turns keep the very tokens that were sampled."""
        turn = [_QUESTION, Message(role="assistant", content=_REPLY)]
        ids = self._encode(self._render([*turn, *messages]).partition(_REPLY)[2])
        # A reply that ended its turn already holds the template's closing token.
        return ids[1:] if ids[0] == last_sampled else ids

    def reply_ids(self, message: Json) -> list[int]:
        """What a model would sample to give this assistant message, with the token that ends its turn."""
        asked = self._render([_QUESTION])
        whole = self._render([_QUESTION, message], asks=False)
        # Some templates open a reply in one way when they ask for it, and in another when they repeat it.
        opening = asked if whole.startswith(asked) else self._around_a_reply[0]
        reply = whole.removeprefix(opening).rstrip("\n")
        if asked.rstrip().endswith(THINKING) and END_OF_THINKING not in reply:
            # Such a template may drop the thinking from a reply that it repeats, and a model must learn to end it.
            thought = _for_template(message)["content"].rpartition(END_OF_THINKING)[0].replace(THINKING, "").strip()
            reply = f"{thought}\n{END_OF_THINKING}\n\n{reply.lstrip()}"
        return self._encode(reply)

    def read(self, prompt_ids: Sequence[int], sampled: Sequence[int], tools: Sequence[Json] = ()) -> Message:
        """The assistant's message. It has `tool_calls` if tools were offered and it called any in readable form."""
        text, functions = self._opened_thinking(prompt_ids) + self.text(sampled), list[Json]()
        if tools and self._knows_tools:
            text, functions = self._parse(prompt_ids, sampled, tools) or (text, [])
        elif tools:
            thought, closed, said = text.rpartition(END_OF_THINKING)
            # A call that was only considered is not made.
            said, functions = (said, []) if THINKING in said else read_tool_calls(said)
            text = thought + closed + said
        calls = [
            {
                # A conversation only grows, so its length tells its turns apart.
                "id": f"call_{len(prompt_ids)}_{number}",
                "type": "function",
                "function": {"name": function["name"], "arguments": json.dumps(function.get("arguments", {}))},
            }
            for number, function in enumerate(functions)
        ]
        return cast(Message, {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {}))

    def text(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in token_ids if token not in self._hidden_tokens])

    def _opened_thinking(self, prompt_ids: Sequence[int]) -> str:
        """Where the template opens the thinking, its tag is the start of the reply for whoever reads that."""
        opened = re.search(rf"{THINKING}\s*$", self.tokenizer.decode(prompt_ids[-_TAG_TOKENS:]))
        return opened[0] if opened else ""

    @cached_property
    def _hidden_tokens(self) -> frozenset[int]:
        """The special tokens, but for the tags around thinking, which some tokenizers count among them."""
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset(n for n, token in added if token.special and token.content not in (THINKING, END_OF_THINKING))

    @cached_property
    def _knows_tools(self) -> bool:
        """Whether the template writes tool calls, in a form that its library can read back."""
        if not getattr(self.tokenizer, "response_template", None):
            try:
                add_response_schema(self.tokenizer)
            except ValueError:
                return False
        return supports_tool_calling(self.tokenizer)

    @cached_property
    def _around_a_reply(self) -> list[str]:
        return self._render([_QUESTION, Message(role="assistant", content=_REPLY)], asks=False).split(_REPLY)

    def _parse(
        self, prompt_ids: Sequence[int], sampled: Sequence[int], tools: Sequence[Json]
    ) -> tuple[str, list[Json]] | None:
        parsed = parse_response(self.tokenizer, list(sampled), prefix=list(prompt_ids), tools=list(tools))
        functions = [call.get("function") for call in parsed.get("tool_calls") or ()]
        if not (functions and all(map(_is_call, functions))):
            return None
        thought = parsed.get("reasoning_content")
        return (f"<think>\n{thought}\n</think>\n\n" if thought else "") + parsed["content"], functions

    def _render(self, messages: Sequence[Json], tools: Sequence[Json] = (), asks: bool = True) -> str:
        messages, options = [_for_template(message) for message in messages], dict(self.prompt.template_options)
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            if self._knows_tools:
                options["tools"] = list(tools) or None
            else:
                messages = _with_tools_as_text(messages, tools)
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks, **options)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def _for_template(message: Json) -> dict[str, Any]:
    """Templates want `content` as one text, and a call's arguments as an object."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "\n".join(part.get("text", "") for part in content)
    role = "system" if message["role"] == "developer" else message["role"]
    shaped = {**message, "role": role, "content": content}
    if calls := shaped.pop("tool_calls", None):
        shaped["tool_calls"] = [{**call, "function": _with_object(call["function"])} for call in calls]
    return shaped


def _with_object(function: Json) -> Json:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return {**function, "arguments": arguments}


def _with_tools_as_text(messages: Sequence[Json], tools: Sequence[Json]) -> list[dict[str, str]]:
    """Only the roles system, user and assistant, and nothing but `content`."""
    plain: list[dict[str, str]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            parts = [message["content"], *map(_call_text, message.get("tool_calls") or ())]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, parts))})
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        # Many templates insist that user and assistant take turns.
        if before.get("role") == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if not tools:
        return plain
    listed = _TOOL_INSTRUCTIONS.format(tools="\n".join(_json(tool.get("function", tool)) for tool in tools))
    system = plain.pop(0)["content"] if plain and plain[0]["role"] == "system" else ""
    return [{"role": "system", "content": f"{system}\n\n{listed}".lstrip()}, *plain]


def read_tool_calls(reply: str) -> tuple[str, list[Json]]:
    """The rest of the text, and each call's name and arguments. A call that cannot be read stays in the text."""
    calls = []

    def take(match: re.Match[str]) -> str:
        try:
            function = json.loads(match[1], strict=False)
        except (ValueError, RecursionError):
            return match[0]
        if not _is_call(function):
            return match[0]
        calls.append(function)
        return ""

    return _CALL.sub(take, reply), calls


def _is_call(function: object) -> bool:
    return (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments", {}), dict)
    )


def _call_text(call: Json) -> str:
    function = call["function"]
    return f"<tool_call>\n{_json({'name': function['name'], 'arguments': function['arguments']})}\n</tool_call>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
