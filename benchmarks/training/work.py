"""The kinds of work that are timed, each as a recipe."""

from dataclasses import dataclass, field
from typing import Any

from recipes.compile import JobRequest, Settings
from recipes.definition import TaskSource, find_recipe

QUICKSTART = "arithmetic-135m"
SIZES = {"135m": QUICKSTART, "360m": "arithmetic-360m"}
ADAPTER = "benchmark"
# Coin flips would soon ruin the model, and with it the length of its replies.
LOW_RATE = 1e-6


@dataclass(frozen=True)
class Work:
    recipe: str
    steps: int
    # Prompts a step, and samples of each. None keeps the recipe's, and its own rewards and learning rate.
    batch: tuple[int, int] | None = None
    # Stock takes this many rows through the small model at once, and half as many through the large one.
    stock_rows: int = 32
    source: TaskSource | None = None
    prompt: dict[str, Any] = field(default_factory=dict)

    def request(self, size: str, steps: int | None, seed: int, **trainer: Any) -> JobRequest:
        recipe = find_recipe(self.recipe)
        if self.batch:
            trainer |= {
                "prompts_per_step": self.batch[0],
                "samples_per_prompt": self.batch[1],
                "learning_rate": LOW_RATE,
            }
        changes = {
            "model": recipe.model if recipe.media else find_recipe(SIZES[size]).model,
            "environment": self.source or recipe.environment,
            "prompt": recipe.prompt.model_copy(update=self.prompt),
            "trainer": recipe.trainer.model_copy(update=trainer),
            "warm_start": None,
        }
        settings = Settings(tasks=1, steps=steps or self.steps, seed=seed, random_rewards=self.batch is not None)
        return JobRequest(recipe=recipe.model_copy(update=changes), mode="train_and_compare", settings=settings)


def own_source(name: str, **settings: Any) -> TaskSource:
    return TaskSource(adapter=ADAPTER, name=name, label=name, settings=settings)


WORD_PROBLEMS = TaskSource(adapter="reasoning_gym", name="gsm_symbolic", label="Word problems")
ROWS = {
    "short": Work(QUICKSTART, 40),
    "reasoning": Work(
        QUICKSTART, 3, (2, 8), 8, WORD_PROBLEMS, {"system": "Think step by step.", "max_new_tokens": 256}
    ),
    "documents": Work(QUICKSTART, 2, (2, 8), 4, own_source("documents"), {"system": "Be brief.", "max_new_tokens": 48}),
    "multi-turn": Work("2048-135m", 2, (2, 8), 4),
    "harness": Work("harnesses-135m", 2, (2, 4), 4),
    "vision": Work("formulas-256m", 2, (2, 8), 8),
}


def waiting(seconds: float) -> Work:
    """Three turns, over which an episode waits `seconds` on average."""
    source = own_source("waiting", seconds=seconds)
    return Work("2048-135m", 48, (2, 4), source=source, prompt={"system": "Be brief.", "max_new_tokens": 4})
