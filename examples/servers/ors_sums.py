"""An Open Reward Standard server with one tool, which takes a sum. It is the one that `ors-sums-135m` trains on.

python examples/servers/ors_sums.py
"""

import re
from itertools import product

from ors import Environment, Server, TextBlock, ToolOutput, tool
from pydantic import BaseModel


class Answer(BaseModel):
    answer: str


class Sums(Environment):
    @classmethod
    def list_splits(cls) -> list[str]:
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split: str) -> list[dict[str, str]]:
        pairs = [(a, b) for a, b in product(range(30), repeat=2) if ((a + 2 * b) % 5 == 0) == (split == "test")]
        return [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]

    def get_prompt(self) -> list[TextBlock]:
        return [TextBlock(text=self.task_spec["question"])]

    @tool
    def submit(self, given: Answer) -> ToolOutput:
        """Submit your answer. This ends the task."""
        right = re.findall(r"\d+", given.answer)[-1:] == [self.task_spec["answer"]]
        return ToolOutput(blocks=[TextBlock(text="Right." if right else "Wrong.")], reward=float(right), finished=True)


server = Server([Sums])
app = server.app

if __name__ == "__main__":
    server.run(host="127.0.0.1", port=8102)
