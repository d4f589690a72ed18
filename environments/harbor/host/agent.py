"""Heldout's harnesses as an agent of Harbor's. The job decides what to run, and this runs it in the environment."""

import asyncio
import os
import shlex
from dataclasses import dataclass
from typing import Any

from harbor.agents.base import BaseAgent
from harbor.agents.capabilities import AgentCapabilities
from harbor.utils.env import resolve_embedded_env_vars

from environments.harbor.host.messages import INBOX, SCRATCH, Exited, Launch, Started
from environments.harbor.host.session import Refused, current

KEPT_OUTPUT_BYTES = 64 * 1024
COMMAND_SECONDS = 120
_LOOK = f"""
home=$HOME; [ -w "$home" ] || home={SCRATCH}/home
mkdir -p {SCRATCH} "$home" 2>/dev/null; chmod 777 {SCRATCH} 2>/dev/null
cd /proc; printf '\\n%s\\n' "$home"; echo [0-9]*; [ -z "$(ls -A /tests 2>/dev/null)" ]; echo $?
"""
# The output goes to a file, since a process that is left running would hold a pipe open.
_LAUNCH = f"""
[ ! -d {INBOX}/item ] || cp -RPf {INBOX}/item/. / || exit
"$@" >{SCRATCH}/output 2>&1 </dev/null & echo $! >{SCRATCH}/pid
wait $! 2>/dev/null; code=$?
tail -c {KEPT_OUTPUT_BYTES} {SCRATCH}/output; printf %s "$mark"; exit $code
"""
# What an agent has left are the new processes with no parent but the first. Those of the first's own session are the
# task's services. Killing one makes orphans of its children, so the search is repeated.
_FIND_LEFT = """
left() {
  found=
  for path in /proc/[0-9]*; do
    id=${path#/proc/}; line=; read -r -d '' line 2>/dev/null <$path/stat; set -- ${line##*) }
    case " $before $$ " in *" $id "*) continue;; esac
    case " $parents " in *" $2 "*) [ "$1" = Z ] || [ "$4" = 1 ] || found="$found $id";; esac
  done
  [ -n "$found" ]
}
"""
_END_LEFT = (
    'parents="0 1"; for _ in {1..200}; do left || break; kill -KILL $found 2>/dev/null; done; ! left || exit 1\n'
)
_EXITED = "heldout: the command has exited"


@dataclass
class Watched:
    """An environment from just before an agent's work, so that what the agent leaves can be told from the rest."""

    environment: Any
    home: str = ""
    processes: str = ""
    has_tests: bool = False

    async def begin(self) -> None:
        looked = await self.environment.exec(_LOOK, timeout_sec=COMMAND_SECONDS)
        if looked.return_code != 0:
            raise Refused(
                f"A command could not be run in its sandbox, which needs bash.\n{looked.stdout or looked.stderr}"
            )
        self.home, self.processes, listed = looked.stdout.splitlines()[-3:]
        self.has_tests = listed != "0"

    async def has_left_processes(self) -> bool:
        return await self._run("parents=1; left")

    async def clean(self, ends_processes: bool) -> None:
        """A process could write the reward once the tests have, and a file such as conftest.py could pass them."""
        if not await self._run(_END_LEFT * ends_processes + ("true" if self.has_tests else "rm -rf /tests")):
            raise Refused("What the agent had left in the sandbox could not be cleared away for the tests.")

    async def _run(self, script: str) -> bool:
        command = f"before={shlex.quote(self.processes)}{_FIND_LEFT}{script}"
        done = await self.environment.exec(command, cwd="/", timeout_sec=COMMAND_SECONDS, user="root")
        return bool(done.return_code == 0)


class Harness(BaseAgent):
    capabilities = AgentCapabilities(skills=True, mcp_servers=True, mcp_http_headers=True)
    _step = 0

    @staticmethod
    def name() -> str:
        return "heldout"

    def version(self) -> str:
        return "1"

    async def setup(self, environment: Any) -> None:
        await environment.bring_mounts()

    async def run(self, instruction: str, environment: Any, context: Any) -> None:
        session, watched = current.get(), Watched(environment)
        await watched.begin()
        session.send(Started(step=self._step, home=watched.home, mcp_servers=list(map(_resolved, self.mcp_servers))))
        self._step += 1
        was_ended = False
        while (message := await session.inbox.get()) != "done":
            if isinstance(message, Launch):
                was_ended |= await self._launch(message, environment)
        await watched.clean(was_ended or not session.request.keeps_processes)

    async def _launch(self, launch: Launch, environment: Any) -> bool:
        """Whether the job ended it."""
        session = current.get()
        command = f"mark='{_EXITED}'; set -- {shlex.join(launch.words)}{_LAUNCH}"
        async with environment.reaching_policy():
            running = asyncio.create_task(environment.exec(command, env=launch.env))
            told = asyncio.create_task(session.inbox.get())
            try:
                await asyncio.wait([running, told], return_when=asyncio.FIRST_COMPLETED)
                if was_ended := told.done():
                    # It may not have begun yet. Whatever escapes this is ended with the processes that are left.
                    await environment.exec(f"kill -KILL $(cat {SCRATCH}/pid)", timeout_sec=COMMAND_SECONDS, user="root")
                    await asyncio.wait([running], timeout=5)
                done = running.result() if running.done() else None
            finally:
                running.cancel()
                told.cancel()
        output, mark, _ = ((done and done.stdout) or "").rpartition(_EXITED)
        if done and not (mark or was_ended):
            # The exit code is then the engine's, and the harness's work was cut short.
            session.send(
                Exited(failure=f"The sandbox failed while the harness ran: {done.stdout or done.stderr or ''}")
            )
        else:
            session.send(Exited(code=done.return_code if done else 0, output=output))
        return was_ended


def _resolved(server: Any) -> dict[str, Any]:
    headers = {name: resolve_embedded_env_vars(value, os.environ.get) for name, value in server.headers.items()}
    return dict(server.model_dump(mode="json")) | {"headers": headers}
