"""Qualifies a harness on this host: it must solve a task, in a real sandbox and through the proxy."""

import secrets
from datetime import UTC, datetime

from environments.harbor.task import SOLUTION_SCRIPT, TEST_SCRIPT, File, HarborTask, Script
from environments.harnesses.arena import Played, open_arena
from environments.harnesses.engine import Trial
from environments.harnesses.plan import HarnessPlan, SandboxKind
from environments.harnesses.scripted import SCRIPTED_WINDOW, scripted_policy
from environments.harnesses.store import Check, Installed
from runs.protocol.vocabulary import Outcome

QUOTED_CHARACTERS = 1000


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
    with open_arena(plan, SCRIPTED_WINDOW) as arena:
        [played] = arena.play([Trial(check_task(), program)], scripted_policy)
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


def _detail(program: Installed, played: Played) -> str:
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
