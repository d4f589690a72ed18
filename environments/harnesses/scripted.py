"""A policy that plays each task's reference solution, for checking a harness and for a warm start's examples."""

import json

from environments.harnesses.definition import Shell, fill
from environments.harnesses.engine import Answer, Call, Json
from environments.harnesses.launch import Window

# So large that no harness shortens its history.
SCRIPTED_WINDOW = Window(context=200_000, reply=4096)
DONE = "Done."


def scripted_policy(calls: list[Call]) -> list[Answer | Exception]:
    return [scripted_answer(call, _reply(call)) for call in calls]


def scripted_answer(call: Call, reply: Json) -> Answer:
    """It has no tokenizer, so four bytes stand for a token. That is enough for the proxy to join the turns."""
    prompt = [token for part in (call.tools, *map(_said, call.messages)) for token in _tokens(part)]
    sampled = _tokens(_said(reply))
    return Answer(reply, prompt, sampled, [0.0] * len(sampled))


def _reply(call: Call) -> Json:
    shell = call.trial.program.harness.shell
    turn = sum(message["role"] == "assistant" for message in call.messages)
    commands = [call.trial.task.command, shell.last_command]
    offered = any(tool.get("function", {}).get("name") == shell.tool for tool in call.tools)
    if offered and turn < len(commands) and (command := commands[turn]):
        return shell_call(shell, command, turn)
    return {"role": "assistant", "content": DONE}


def shell_call(shell: Shell, command: str, turn: int) -> Json:
    function = {"name": shell.tool, "arguments": json.dumps(fill(shell.arguments, {"command": command}))}
    call = {"id": f"call_{turn}", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _said(message: Json) -> list[object]:
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return [message["role"], message["content"], [(call["name"], json.loads(call["arguments"])) for call in calls]]


def _tokens(value: object) -> list[int]:
    data = json.dumps(value, sort_keys=True).encode()
    return [int.from_bytes(data[start : start + 4]) for start in range(0, len(data), 4)]
