"""One evaluation of Inspect's that never ends. Each episode is a sample that is added to it as it runs."""

import asyncio
import math
from collections import Counter
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from tempfile import mkdtemp
from typing import Any

from inspect_ai import SampleSource, Task, enqueue_sample, eval_async, task_with
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample, transcript
from inspect_ai.model import ModelAPI, get_model, messages_to_openai, model_output_from_openai, modelapi
from inspect_ai.scorer import CORRECT, INCORRECT, NOANSWER, PARTIAL, value_to_float
from inspect_ai.solver import solver
from inspect_ai.util import LimitExceededError

from environments.adapters.inspect import InspectOptions
from environments.adapters.model_calls import LoopEpisode, NoMoreTurns, begin, completion_of, judged
from environments.episodes import EnvironmentFailure, Judgement

# The job decides how many episodes are open.
UNLIMITED = 100_000
GRADES = (CORRECT, INCORRECT, PARTIAL, NOANSWER, True, False, "yes", "no", "true", "false")
SELF_GRADED = (
    "The task's scorer asks the model that is being scored, which would then learn to grade itself. "
    "Give the task a scorer that needs no model."
)

_episode: ContextVar[LoopEpisode | None] = ContextVar("episode", default=None)


@modelapi(name="heldout")
class _Policy(ModelAPI):
    async def generate(self, input: list[Any], tools: list[Any], tool_choice: Any, config: Any) -> Any:
        if (episode := _episode.get()) is None or _is_scoring():
            raise EnvironmentFailure(SELF_GRADED)
        functions = [
            tool.model_dump(include={"name", "description", "parameters"}, exclude_none=True) for tool in tools
        ]
        request = {"messages": await messages_to_openai(input), "tool_choice": tool_choice, "stop": config.stop_seqs}
        try:
            reply = await asyncio.wrap_future(episode.ask(request | {"tools": [{"function": f} for f in functions]}))
        except NoMoreTurns:
            raise LimitExceededError("custom", value=0, limit=0, message="The model has no turns left.") from None
        return await model_output_from_openai(completion_of(reply))


def _is_scoring() -> bool:
    events = transcript().events
    begun = {each.id for each in events if each.event == "span_begin" and each.type in ("scorer", "scorers")}
    return bool(begun - {each.id for each in events if each.event == "span_end"})


@dataclass(frozen=True)
class _Open:
    episode: LoopEpisode
    ended: asyncio.Future[EvalSample] = field(default_factory=asyncio.Future)


class Evaluation(SampleSource):
    def __init__(self, task: Task, options: InspectOptions) -> None:
        self._options = options
        # By the sample's id and its epoch, which counts the attempts at it.
        self._open: dict[tuple[Any, int], _Open] = {}
        self._epochs: Counter[Any] = Counter()
        for number, sample in enumerate(task.dataset, 1):
            sample.id = number if sample.id is None else sample.id
        self._added = asyncio.Event()
        begin(self._start(task)).result()

    async def play(self, sample: Sample, episode: LoopEpisode) -> Judgement:
        self._epochs[sample.id] += 1
        epoch = self._epochs[sample.id]
        opened = self._open[sample.id, epoch] = _Open(episode)
        try:
            self._context.result().run(enqueue_sample, sample.model_copy(deep=True), epoch=epoch)
            self._added.set()
            await self._unless_ended(opened.ended)
        finally:
            del self._open[sample.id, epoch]
        return self._judgement(opened.ended.result())

    async def next_samples(self) -> list[Sample]:
        """Inspect asks whenever nothing is running."""
        if not self._context.done():
            self._context.set_result(copy_context())
        await self._added.wait()
        self._added.clear()
        return []

    async def sample_complete(self, sample: EvalSample) -> None:
        self._open[sample.id, sample.epoch].ended.set_result(sample)

    async def _start(self, task: Task) -> None:
        # Only within it can samples be added.
        self._context: asyncio.Future[Context] = asyncio.Future()
        own_setup = task.setup if isinstance(task.setup, list) else [task.setup] if task.setup else []
        changed = task_with(task, dataset=self, setup=[self._marker(), *own_setup], model=None, early_stopping=None)
        # A reply waits for its batch and for the trainer, which must not cost it its score.
        changed = task_with(changed, time_limit=None, working_limit=None)
        limits = dict.fromkeys(("max_samples", "max_connections", "max_sandboxes"), UNLIMITED)
        unlogged = {"log_dir": mkdtemp(), "log_samples": False, "log_realtime": False, "score_display": False}
        running = eval_async(
            changed, get_model("heldout/policy"), fail_on_error=False, ctl_server=False, **limits, **unlogged
        )
        self._running = asyncio.create_task(running)
        await self._unless_ended(self._context)

    async def _unless_ended(self, awaited: asyncio.Future[Any]) -> None:
        await asyncio.wait([awaited, self._running], return_when=asyncio.FIRST_COMPLETED)
        if not awaited.done():
            causes = [log.error.message for log in self._running.result() if log.error]
            raise EnvironmentFailure(f"Inspect's evaluation has ended. {' '.join(causes)}")

    def _marker(self) -> Any:
        async def mark(state: Any, generate: Any) -> Any:
            _episode.set(self._open[state.sample_id, state.epoch].episode)
            return state

        return solver(name="heldout_episode")(lambda: mark)()

    def _judgement(self, sample: EvalSample) -> Judgement:
        if sample.error:
            cause = SELF_GRADED if "learn to grade itself" in sample.error.message else sample.error.message[:1500]
            raise EnvironmentFailure(f"The sample failed. {cause}")
        scores: dict[str, Any] = {}
        for name, score in (sample.scores or {}).items():
            values = score.value if isinstance(score.value, dict) else {"": score.value}
            scores |= {f"{name}.{key}".rstrip("."): (value, score) for key, value in values.items()}
        name = self._options.score or next(iter(scores), "")
        if name not in scores or (len(scores) > 1 and not self._options.score):
            raise EnvironmentFailure(
                f"Name the reward in the setting score. The scores: {', '.join(scores) or 'none'}."
            )
        value, score = scores[name]
        is_grade = isinstance(value, str | bool) and (value in GRADES or str(value).lower() in GRADES)
        # Inspect would count whatever is no number as 0.
        if not (is_grade or _is_number(value)):
            raise EnvironmentFailure(f"The scorer {name} gave {value!r:.200}, which is no score.")
        pass_at = 1.0 if is_grade and self._options.pass_at is None else self._options.pass_at
        return judged(value_to_float()(value), pass_at, f"Its scorer {name} gave {value}.", score.answer)


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(float(value))
    except (TypeError, ValueError):
        return False
