"""The only code that turns messages into tokens, and tokens into messages. Messages and tools have OpenAI's shape."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache, cached_property
from itertools import groupby, takewhile
from typing import Any, cast
from uuid import uuid4

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import add_response_schema, parse_response, supports_tool_calling

from environments.episodes import Message
from environments.graders.grade import with_system_prompt
from environments.graders.reading import END_OF_THINKING, THINKING
from recipes.chat_format import NEXT_TURN, PLAIN_TEMPLATE, ChatFormat, without_system_turns
from recipes.definition import Prompt
from recipes.modalities import cannot_take
from runs.protocol.media import Part, is_media, media_in, with_media_after_tools
from training.processor import Processor, vocabulary_ids
from training.samplers.base import StopText
from training.workspace import JobFailure

_REPLY = "HELDOUT-REPLY"
# Until a template gets them, messages are text, with the kind of each image or sound between two of these.
_MEDIUM = uuid4().hex
# Enough for the tag and the line breaks after it, even at a token for each character.
_TAG_TOKENS = 16
_QUESTION = Message(role="user", content="?")
_TURN = [_QUESTION, Message(role="assistant", content=_REPLY)]
# Some templates write today's date, and a run may be scored or resumed on another day than it began.
TODAY = date(2026, 1, 1)
# It hides transformers' own function. A template can be given no function from outside.
_FIXED_CLOCK = "{% macro strftime_now(form) %}{{ form FILTERS }}{% endmacro %}\n".replace(
    "FILTERS", "".join(f"|replace('%{code}', '{TODAY.strftime('%' + code)}')" for code in (*"aAbBdHmMSyY", "-d"))
)

# The tokens that Gemma 4 and Mistral put around their thinking. Graders know one pair.
_THINKING_TAGS = {THINKING: THINKING, END_OF_THINKING: END_OF_THINKING}
_THINKING_TAGS |= {"<|channel>": THINKING, "<channel|>": END_OF_THINKING}
_THINKING_TAGS |= {"[THINK]": THINKING, "[/THINK]": END_OF_THINKING}
# gpt-oss and Muse reply with several messages, each under a header that says whom it is for.
_HEADER_END, _MESSAGE_END = "<|message|>", re.compile(r"<\|(?:end|return|call|endoftext|eom|eot)\|>")

Json = Mapping[str, Any]

# For chat templates that do not know tools. It is the form that Hermes and Qwen models use.
_TOOL_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n"
    'To call one, write:\n<tool_call>\n{{"name": NAME, "arguments": {{...}}}}\n</tool_call>'
)
_CALL = re.compile(r"\n?<tool_call>(.*?)</tool_call>", re.DOTALL)


def render(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Json], asks: bool = True, **options: Any) -> str:
    if "strftime_now" in (template := tokenizer.get_chat_template(tools=options.get("tools"))):
        options["chat_template"] = _FIXED_CLOCK + template
    shaped = [_in_parts(message, _takes_only_parts(template)) for message in messages]
    return tokenizer.apply_chat_template(shaped, tokenize=False, add_generation_prompt=asks, **options)


@cache
def _takes_only_parts(template: str) -> bool:
    """Some vision models' templates write nothing for a content that is a string."""

    def shows(content: object) -> bool:
        with suppress(TemplateError, TypeError):
            return (
                _REPLY in render_jinja_template([[{"role": "user", "content": content}]], chat_template=template)[0][0]
            )
        return False

    return "image" in template and not shows(_REPLY) and shows([{"type": "text", "text": _REPLY}])


def _in_parts(message: Json, always: bool) -> Json:
    if not (always or _MEDIUM in (message.get("content") or "")):
        return message
    pieces = enumerate((message.get("content") or "").split(_MEDIUM))
    parts = [{"type": piece} if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def end_of_turn_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The token with which the template closes a reply. Many models' configurations leave it out."""
    try:
        closing = render(tokenizer, _TURN, asks=False).partition(_REPLY)[2].lstrip()
    except TemplateError:
        return None
    first = next(iter(tokenizer.encode(closing, add_special_tokens=False)), None)
    return first if first in tokenizer.added_tokens_decoder else None


@dataclass(frozen=True)
class Chat:
    tokenizer: PreTrainedTokenizerBase
    prompt: Prompt
    processor: Processor | None = None

    @cached_property
    def format(self) -> ChatFormat:
        if self.tokenizer.chat_template == PLAIN_TEMPLATE:
            return "plain"
        # Some templates refuse a system turn, and some drop it, at least once the conversation has gone on.
        with suppress(TemplateError):
            messages = [{"role": "system", "content": _REPLY}, _QUESTION, Message(role="assistant", content="!")]
            if _REPLY in render(self.tokenizer, messages, asks=False, **self.prompt.template_options):
                return "own"
        return "own, with no system turn"

    @cached_property
    def stop_text(self) -> StopText | None:
        return StopText(NEXT_TURN, self.tokenizer.decode) if self.format == "plain" else None

    def opening(self, messages: Sequence[Message]) -> list[Message]:
        return with_system_prompt(messages, self.prompt.system)

    def prompt_ids(self, messages: Sequence[Json], tools: Sequence[Json] = ()) -> list[int]:
        return self._encode(self._render(messages, tools), self._media(messages))

    def stock_inputs(self, messages: Sequence[Json]) -> Any:
        """For transformers' `generate`, of messages with images or audio."""
        parts = self._media(messages)
        assert self.processor
        return self.processor.inputs(parts, self.prompt.processor_options, self._render(messages))

    def bridge_ids(self, sampled: Sequence[int], messages: Sequence[Json], calls: Sequence[Json] = ()) -> list[int]:
        """From the end of a reply to the start of the next. Earlier turns keep the very tokens that were sampled."""
        if calls and self._knows_tools:
            ids = self._after_calls(calls, messages)
        else:
            bridge = self._render([*_TURN, *messages]).partition(_REPLY)[2]
            began_the_next = self.stop_text and self.stop_text.ends(sampled)
            ids = self._encode(
                bridge.removeprefix(f"\n{NEXT_TURN}") if began_the_next else bridge, self._media(messages)
            )
        # A reply that ended its turn already holds the template's closing token.
        return ids[1:] if ids and ids[0] == sampled[-1] and ids[0] in self._marks else ids

    def _after_calls(self, calls: Sequence[Json], messages: Sequence[Json]) -> list[int]:
        """Some templates write a tool's result only after its call, and under that call's name."""
        marked = [{**call, "function": {**call["function"], "arguments": {"a": _REPLY}}} for call in calls]
        turn = [_QUESTION, {"role": "assistant", "tool_calls": marked}]
        *before, closing = self._render(turn, asks=False).rstrip("\n").split(_REPLY)
        rest = self._encode(self._render([*turn, *messages]).split(_REPLY, len(before))[-1], self._media(messages))
        pairs = zip(self._encode(closing), rest, strict=False)
        return rest[len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) :]

    def reply_ids(self, message: Json) -> list[int]:
        """What a model would sample to give this assistant message, with the token that ends its turn."""
        asked = self._render([_QUESTION])
        whole = self._render([_QUESTION, message], asks=False)
        # Some templates open a reply in one way when they ask for it, and in another when they repeat it.
        opening = asked if whole.startswith(asked) else self._around_a_reply[0]
        reply = whole.removeprefix(opening).rstrip("\n")
        # Some ask for another reply even when they are told not to.
        if (closing := self._marks.get(self._end_of_turn)) and closing in reply:
            reply = reply.rpartition(closing)[0] + closing
        if asked.rstrip().endswith(THINKING) and END_OF_THINKING not in reply:
            # Such a template may drop the thinking from a reply that it repeats, and a model must learn to end it.
            thought = _for_template(message)["content"].rpartition(END_OF_THINKING)[0].replace(THINKING, "").strip()
            reply = f"{thought}\n{END_OF_THINKING}\n\n{reply.lstrip()}"
        return self._encode(reply)

    def read(self, prompt_ids: Sequence[int], sampled: Sequence[int], tools: Sequence[Json] = ()) -> Message:
        """The assistant's message. It has `tool_calls` if tools were offered and it called any in readable form."""
        text, functions = self._opened_thinking(prompt_ids) + self.text(sampled), list[Json]()
        if self._has_channels and _HEADER_END in (marked := self.tokenizer.decode(sampled)):
            text, functions = _read_channels(marked, bool(tools))
        elif tools and self._knows_tools:
            text, functions = self._parse(prompt_ids, sampled, tools) or (text, [])
        if tools and not (functions or self._knows_tools):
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
        text = self._decode([token for token in token_ids if token not in self._hidden_tokens])
        return text.partition(NEXT_TURN)[0].strip() if self.stop_text else text

    def _decode(self, token_ids: Sequence[int]) -> str:
        text = self.tokenizer.decode(token_ids)
        for tag in _THINKING_TAGS.keys() & {self._marks.get(token) for token in token_ids}:
            text = text.replace(tag, _THINKING_TAGS[tag])
        return text

    def _opened_thinking(self, prompt_ids: Sequence[int]) -> str:
        """Where the template opens the thinking, its tag is the start of the reply for whoever reads that."""
        opened = re.search(rf"{THINKING}(thought)?\s*$", self._decode(vocabulary_ids(prompt_ids[-_TAG_TOKENS:])))
        return opened[0] if opened else ""

    @cached_property
    def _hidden_tokens(self) -> frozenset[int]:
        """The special tokens, but for the tags around thinking, which some tokenizers count among them."""
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset(n for n, token in added if token.special and token.content not in _THINKING_TAGS)

    @cached_property
    def _end_of_turn(self) -> int | None:
        return end_of_turn_id(self.tokenizer)

    @cached_property
    def _marks(self) -> dict[int | None, str]:
        return {number: token.content for number, token in self.tokenizer.added_tokens_decoder.items()}

    @cached_property
    def _has_channels(self) -> bool:
        return {"<|start|>", _HEADER_END} <= set(self._marks.values())

    @cached_property
    def _knows_tools(self) -> bool:
        """Whether the template writes tool calls, in a form that its library can read back."""
        if not getattr(self.tokenizer, "response_template", None):
            try:
                add_response_schema(self.tokenizer)
            except ValueError:
                return False
        # DeepSeek's templates write calls, and leave it to the system prompt to list the tools.
        tool = {"name": _REPLY, "description": "", "parameters": {"type": "object", "properties": {}}}
        offered = [{"type": "function", "function": tool}]
        return supports_tool_calling(self.tokenizer) and _REPLY in render(self.tokenizer, [_QUESTION], tools=offered)

    @cached_property
    def _shows_tools_media(self) -> bool:
        assert self.processor
        kind, placeholder = next(iter(self.processor.placeholders.items()))
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
        result = {"role": "tool", "tool_call_id": "1", "name": "look", "content": f"{_MEDIUM}{kind}{_MEDIUM}"}
        with suppress(TemplateError, TypeError):
            turn = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
            return placeholder in render(self.tokenizer, turn)
        return False

    @cached_property
    def _around_a_reply(self) -> list[str]:
        return self._render(_TURN, asks=False).split(_REPLY)

    def _parse(
        self, prompt_ids: Sequence[int], sampled: Sequence[int], tools: Sequence[Json]
    ) -> tuple[str, list[Json]] | None:
        parsed = parse_response(self.tokenizer, list(sampled), prefix=vocabulary_ids(prompt_ids), tools=list(tools))
        functions = [call.get("function") for call in parsed.get("tool_calls") or ()]
        if not (functions and all(map(_is_call, functions))):
            return None
        thought = parsed.get("reasoning_content") or parsed.get("thinking")
        return (f"<think>\n{thought}\n</think>\n\n" if thought else "") + parsed["content"], functions

    def _render(self, messages: Sequence[Json], tools: Sequence[Json] = (), asks: bool = True) -> str:
        if self._media(messages) and self._knows_tools and not self._shows_tools_media:
            messages = with_media_after_tools(messages)
        messages, options = [_for_template(message) for message in messages], dict(self.prompt.template_options)
        for message in messages if self.processor else ():
            message["content"] = cast(Processor, self.processor).without_placeholders(message["content"])
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            if self._knows_tools:
                options["tools"] = list(tools) or None
            else:
                messages = _with_tools_as_text(messages, tools)
        if self.format == "own, with no system turn" and any(message["role"] == "system" for message in messages):
            messages = without_system_turns(messages)
        if self._has_channels:
            messages = list(map(_with_thinking_apart, messages))
        return render(self.tokenizer, messages, asks, **options)

    def _media(self, messages: Sequence[Json]) -> list[Part]:
        """A model that cannot take them is never shown the text alone."""
        parts = [
            part for each in messages if isinstance(each.get("content"), list) for part in media_in(each["content"])
        ]
        for part in parts:
            if not (self.processor and part["type"] in self.processor.placeholders):
                advice = "If it is one, it needs its processor's files, and the recipe needs environment.media."
                raise JobFailure(f"{cannot_take('this model', part['type'])} {advice}")
        return parts

    def _encode(self, text: str, parts: Sequence[Part] = ()) -> list[int]:
        if parts and self.processor:
            return self.processor.encode(text, parts, self.prompt.processor_options)
        return self.tokenizer.encode(text, add_special_tokens=False)


def _for_template(message: Json) -> dict[str, Any]:
    """Templates want `content` as one text, and a call's arguments as an object."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(
            "".join(f"{_MEDIUM}{part['type']}{_MEDIUM}" for part in run)
            if are_media
            else "\n".join(part.get("text", "") for part in run)
            for are_media, run in groupby(content, is_media)
        )
    role = "system" if message["role"] == "developer" else message["role"]
    shaped = {**message, "role": role, "content": content}
    if calls := shaped.pop("tool_calls", None):
        shaped["tool_calls"] = [{**call, "function": _with_object(call["function"])} for call in calls]
    return shaped


def _with_thinking_apart(message: dict[str, Any]) -> dict[str, Any]:
    thought, closed, said = message["content"].rpartition(END_OF_THINKING)
    if not (closed and message["role"] == "assistant"):
        return message
    apart = {"thinking": thought.replace(THINKING, "").strip(), "content": said.strip()}
    # Beside a call, the template takes one of the two.
    return message | (apart | {"content": ""} if "tool_calls" in message else apart)


def _read_channels(reply: str, has_tools: bool) -> tuple[str, list[Json]]:
    """Only what is for the user is the answer. All else that is not a call counts as thinking."""
    thoughts, said, functions = [], [], list[Json]()
    for header, _, body in (message.partition(_HEADER_END) for message in _MESSAGE_END.split(reply)):
        if has_tools and (called := re.search(r"to=functions\.([^\s<]+)", header)):
            with suppress(ValueError, RecursionError):
                if _is_call(function := {"name": called[1], "arguments": json.loads(body, strict=False)}):
                    functions.append(function)
                    continue
        if "<|channel|>final" in header or "to=user" in header:
            said.append(body)
        elif body:
            thoughts.append(body)
    thought = "\n".join([THINKING, *thoughts, END_OF_THINKING, "", ""]) if thoughts else ""
    return thought + "\n".join(said), functions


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
