"""Checks a harness on this host: with a scripted policy, it must solve a task in a real sandbox."""

import json
import secrets
from datetime import UTC, datetime

from environments.harbor.task import SOLUTION_SCRIPT, TEST_SCRIPT, File, HarborTask, Script
from environments.harnesses.definition import HarnessPlan, SandboxKind, Shell, fill
from environments.harnesses.engine import Answer, Call, Json, RolloutSpec
from environments.harnesses.install import Check, Installed
from environments.harnesses.launch import Window
from environments.harnesses.runner import RolloutResult, open_runner
from runs.protocol.vocabulary import Outcome

# So large that no harness shortens its history.
SCRIPTED_WINDOW = Window(context=200_000, reply=4096)
DONE = "Done."

QUOTED_CHARACTERS = 1000


async def scripted_policy(call: Call) -> Answer:
    """Plays each task's reference solution, for the check and for a warm start's examples."""
    return scripted_answer(call, _reply(call))


def scripted_answer(call: Call, reply: Json) -> Answer:
    """It has no tokenizer, so four bytes stand for a token. That is enough for the proxy to join the turns."""
    prompt = [token for part in (call.tools, *map(_said, call.messages)) for token in _tokens(part)]
    sampled = _tokens(_said(reply))
    return Answer(reply, prompt, sampled, [0.0] * len(sampled))


def _reply(call: Call) -> Json:
    shell = call.trial.program.harness.shell
    turn = sum(message["role"] == "assistant" for message in call.messages)
    commands = [call.trial.task.all_steps[call.step].solution.command, shell.last_command]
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


def check_task() -> HarborTask:
    word = secrets.token_hex(4)
    test = f'if [ "$(cat /app/word.txt)" = {word} ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt'
    return HarborTask(
        name="check",
        instruction=f"Write {word} to word.txt.",
        tests=Script(files={TEST_SCRIPT: File(content=test.encode())}),
        solution=Script(files={SOLUTION_SCRIPT: File(content=f"echo {word} > word.txt".encode())}),
    )


def check_harness(program: Installed, sandbox: SandboxKind, image: str | None = None) -> Check:
    """The result is kept, and this host's workers pass it on to the console."""
    plan = HarnessPlan(evaluation=[program.harness.name], sandbox=sandbox, image=image)
    with open_runner(plan, SCRIPTED_WINDOW) as runner:
        [played] = runner.play([RolloutSpec(check_task(), program)], scripted_policy)
    sequences = played.capture.sequences
    check = Check(
        passed=played.judgement.outcome is Outcome.PASSED,
        detail=_detail(program, played),
        checked_at=datetime.now(UTC),
        prompt_tokens=sequences[0].loss_mask.index(1) if sequences else None,
        digest=program.digest,
    )
    program.record(sandbox, check)
    return check


def _detail(program: Installed, played: RolloutResult) -> str:
    capture, shell = played.capture, program.harness.shell.tool
    if played.judgement.outcome is Outcome.PASSED:
        return f"It solved the task in {sum(each.replies for each in capture.sequences)} turns."
    if played.judgement.outcome is Outcome.ERROR:
        return played.judgement.reason
    tools = [tool.get("function", {}).get("name") for tool in capture.sequences[0].tools]
    if shell not in tools:
        return f"It offers no tool named {shell}. Its tools are: {', '.join(map(str, tools)) or 'none'}."
    said = next((message["content"] for message in capture.messages if message["role"] == "tool"), "")
    return f"The command was not carried out. The tool answered: {said[:QUOTED_CHARACTERS]}"
