"""Environments on OpenEnv's own server library, each under a path of one application."""

import asyncio
import random

import numpy as np
from fastapi import FastAPI, WebSocket
from fastapi.responses import RedirectResponse
from fastmcp import FastMCP
from fastmcp.utilities.types import Audio, Image
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)

from examples.servers import openenv_sums
from examples.servers.openenv_sums import Answer, Question, Sums
from tests.media.files import encoded, picture, png, tone


class Fickle(Sums):
    def reset(self):
        return Question(question=str(random.random()))


class Listed(Sums):
    def list_splits(self):
        return ["train", "test"]

    def num_tasks(self, split):
        return 3

    def reset(self, split, index):
        self.total = index + (10 if split == "test" else 0)
        return Question(question="Guess my number.")

    @property
    def state(self):
        return State(total=self.total)


class Move(Action):
    steps: int
    paid: float | None = None
    last: bool = False


class Walk(Sums):
    async def step_async(self, action):
        if action.steps < 0:
            raise RuntimeError("The database is away.")
        await asyncio.sleep(action.steps // 100)
        return Question(question=f"You walked {action.steps}.", reward=action.paid, done=action.last)


class Toolbox(MCPEnvironment):
    """Like OpenEnv's echo server: it has tools, and never pays or ends an episode."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("toolbox")

        @tools.tool
        def divide(dividend: int, divisor: int) -> int:
            """Divide two numbers."""
            return dividend // divisor

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"status": "ready"})

    def _step_impl(self, action, **_):
        return Observation()


class Screen(Observation):
    goal: str
    screenshot: str | list[list[list[int]]]


class Screens(Sums):
    def reset(self, seed):
        return Screen(goal="Look.", screenshot=encoded(png(seed)))

    def step(self, action):
        return Screen(goal="", screenshot=np.asarray(picture(1, (40, 32))).tolist())


class Studio(Toolbox):
    def __init__(self):
        tools = FastMCP("studio")

        @tools.tool
        def record():
            return ["Here.", Image(data=png(), format="png"), Audio(data=tone(), format="wav")]

        MCPEnvironment.__init__(self, tools)


app = FastAPI()
# Under `/moved` only the WebSocket is redirected, and under `/gone` everything is.
moved = FastAPI()


@moved.get("/schema")
def schema():
    return {"action": Answer.model_json_schema()}


@moved.websocket("/ws")
async def redirect_socket(socket: WebSocket):
    await socket.send_denial_response(RedirectResponse(str(socket.url).replace("/moved/", "/sums/")))


@app.get("/gone/{path:path}")
def redirect(path: str):
    return RedirectResponse(f"/sums/{path}")


app.mount("/moved", moved)
app.mount("/sums", openenv_sums.app)
app.mount("/single", create_fastapi_app(Sums, Answer, Question))
app.mount("/fickle", create_fastapi_app(Fickle, Answer, Question))
app.mount("/listed", create_fastapi_app(Listed, Answer, Question))
app.mount("/walk", create_fastapi_app(Walk, Move, Question, max_concurrent_envs=16))
app.mount("/toolbox", create_fastapi_app(Toolbox, CallToolAction, CallToolObservation, max_concurrent_envs=4))
app.mount("/screens", create_fastapi_app(Screens, Answer, Screen, max_concurrent_envs=4))
app.mount("/studio", create_fastapi_app(Studio, CallToolAction, CallToolObservation, max_concurrent_envs=4))
