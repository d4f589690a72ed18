"""Environments on the Open Reward Standard's own server library."""

from ors import ImageBlock, Server, TextBlock, ToolOutput, tool
from pydantic import BaseModel

from examples.servers.ors_sums import Sums
from tests.media.files import encoded, png


class Text(BaseModel):
    text: str


class Workshop(Sums):
    sessions = 0
    # The SDK would share its parent's.
    _num_tasks_cache = {}

    @classmethod
    def list_splits(cls):
        return ["train"]

    @classmethod
    def list_tasks(cls, split):
        return [{"question": "Guess my number.", "answer": str(number)} for number in (7301, 7302, 7303)]

    def setup(self):
        Workshop.sessions += 1

    def teardown(self):
        Workshop.sessions -= 1

    @tool
    def count_sessions(self) -> ToolOutput:
        return ToolOutput(blocks=[TextBlock(text=str(Workshop.sessions))])

    @tool
    def echo(self, given: Text) -> ToolOutput:
        return ToolOutput(blocks=[TextBlock(text=given.text)])

    @tool
    def crash(self) -> ToolOutput:
        raise RuntimeError("The disk is full.")


class Pictures(Sums):
    _num_tasks_cache = {}

    def get_prompt(self):
        return [ImageBlock(data=encoded(png(self.task_spec["question"])), mimeType="image/png"), TextBlock(text="Sum?")]

    @tool
    def zoom(self) -> ToolOutput:
        return ToolOutput(blocks=[ImageBlock(data=encoded(png(1, (200, 200))), mimeType="image/png")])


app = Server([Sums, Workshop, Pictures]).app
