"""Report a TRL trainer's attempts and metrics. Only this module of the client needs `transformers`."""

from __future__ import annotations

import atexit
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, overload

from transformers import TrainerCallback

from heldout.reporting import Attempt, metrics, number, task_id

RewardFunction = Callable[..., Any]
Passes = Callable[[float], bool]
NOT_ATTACHED = "Pass this HeldoutCallback to the trainer as well: callbacks=[callback]."
NOT_ALL = "With reward_weights, give `track` the list of all the trainer's reward functions."


class HeldoutCallback(TrainerCallback):
    """Reports what the trainer logs as metrics. `track` reports a reward function's results as attempts.

    `evaluate()` before the first update is the baseline, and after training the evaluation. What the trainer scores
    while it trains, as with `eval_steps`, is validation. The last step's stands in for an evaluation that never comes.
    """

    def __init__(
        self, *, traces: bool = True, id_column: str | None = None, environment_column: str | None = None
    ) -> None:
        self._traces = traces
        self._id_column, self._environment_column = id_column, environment_column
        self._model: Any = None
        self._args: Any = None
        self._end_tokens: list[int | None] = []
        self._phases = _Phases()
        self._in_step = False
        # Of the evaluation that the trainer will log next.
        self._scored_phase: str | None = None
        # How many completions all ranks have sampled for each step.
        self._sampled: Counter[int] = Counter()
        # By step: validation on the held-out tasks, which is the evaluation if the script ends without another.
        self._stand_ins: dict[int, list[Attempt]] = {}

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self._model, self._args = model, args

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self._model, self._args = model, args
        tokenizer = getattr(kwargs.get("processing_class"), "tokenizer", kwargs.get("processing_class"))
        self._end_tokens = [getattr(tokenizer, name, None) for name in ("eos_token_id", "pad_token_id")]
        self._phases.begin_training(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._in_step = True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._in_step = False

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._phases.in_training = False
        if state.global_step not in self._stand_ins or args.load_best_model_at_end:
            self._stand_ins = {}
        else:
            atexit.register(self._report_stand_ins)

    def _report_stand_ins(self) -> None:
        for attempts in self._stand_ins.values():
            for attempt in attempts:
                attempt.repeat_as("evaluation")
        self._stand_ins = {}

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        scored, self._scored_phase = self._scored_phase, None
        # The trainer has already averaged these over the ranks.
        if not state.is_world_process_zero:
            return
        values = {name: value for name, value in (logs or {}).items() if isinstance(number(value), (int, float))}
        if scored or any(name.startswith("eval_") for name in values):
            held_out = {name.removeprefix("eval_"): value for name, value in values.items()}
            metrics(held_out, state.global_step, scored or self._phases.place(None, args, state)[0])
        else:
            metrics(values, state.global_step, "training")

    @overload
    def track(self, reward_function: RewardFunction, *, passed: Passes | None = None) -> RewardFunction: ...

    @overload
    def track(
        self, reward_function: Sequence[RewardFunction], *, passed: Passes | None = None
    ) -> list[RewardFunction]: ...

    def track(self, reward_function: Any, *, passed: Passes | None = None) -> Any:
        """The same function, reporting one attempt for each completion. Without `passed`, attempts are `scored`.

        Given all of the trainer's functions as a list, an attempt's reward is their weighted sum, each is one of its
        parts, and `passed` judges the score of the first.
        """
        functions = [reward_function] if callable(reward_function) else list(reward_function)
        scoring = _Scoring(list(map(_name_of, functions)), passed, is_whole=not callable(reward_function))
        wrappers = [self._tracked(function, place, scoring) for place, function in enumerate(functions)]
        return wrappers[0] if callable(reward_function) else wrappers

    def _tracked(self, function: RewardFunction, place: int, scoring: _Scoring) -> RewardFunction:
        def tracked(**batch: Any) -> Any:
            with self._reporting(batch, place, scoring) as report:
                return report(function(**batch))

        async def tracked_async(**batch: Any) -> Any:
            with self._reporting(batch, place, scoring) as report:
                return report(await function(**batch))

        wrapper = tracked_async if _is_async(function) else tracked
        # TRL names its reward metrics after the function.
        wrapper.__name__ = _name_of(function)
        return wrapper

    @contextmanager
    def _reporting(self, batch: dict[str, Any], place: int, scoring: _Scoring) -> Iterator[Callable[[Any], Any]]:
        """The batch's attempts are completed once every function has scored it, or one has raised."""
        current = scoring.batch
        if current is None or current.completions is not batch["completions"] or place in current.asked:
            current = scoring.batch = _Batch(batch["completions"], self._attempts(batch))
        current.asked.add(place)

        def report(rewards: Sequence[Any]) -> Sequence[Any]:
            current.scores[place] = list(map(number, rewards))
            return rewards

        try:
            yield report
            if len(current.scores) == len(scoring.names):
                scoring.judge(current, getattr(self._args, "reward_weights", None))
                self._complete(current)
        except BaseException as error:
            for attempt in current.attempts:
                attempt.error(f"The reward function raised {type(error).__name__}: {error}")
            self._complete(current)
            raise

    def _complete(self, batch: _Batch) -> None:
        attempts, batch.attempts = batch.attempts, []
        for attempt in attempts:
            attempt.complete()
            self._remember_stand_in(attempt)

    def _remember_stand_in(self, attempt: Attempt) -> None:
        if attempt.phase == "evaluation":
            self._stand_ins = {}
        elif attempt.phase == "validation" and attempt.step and self._phases.may_stand_in(str(attempt.task_id)):
            self._stand_ins = {attempt.step: self._stand_ins.get(attempt.step, [])}
            self._stand_ins[attempt.step].append(attempt)

    def _attempts(self, batch: dict[str, Any]) -> list[Attempt]:
        if self._model is None:
            raise RuntimeError(NOT_ATTACHED)
        # Unsloth leaves the model in training mode whenever it has sampled, also in an evaluation.
        is_training = self._in_step and self._model.training
        state, prompts = batch["trainer_state"], batch["prompts"]
        ids = batch[self._id_column] if self._id_column else [task_id(prompt) for prompt in prompts]
        traces = [_trace(*pair) if self._traces else {} for pair in zip(prompts, batch["completions"])]
        for trace, name in zip(traces, batch[self._environment_column] if self._environment_column else ()):
            trace["environment"] = None if name is None else str(name)
        for trace, completion, tokens in zip(traces, batch["completions"], batch.get("completion_ids", ())):
            # The tokens of several turns include those of the tools' results.
            if isinstance(completion, str) or len(completion) == 1:
                trace["usage"] = {"completion_tokens": len(tokens)}
                if is_training and self._is_cut_off(tokens):
                    trace["grading"] = {"truncated": True}
        if is_training:
            # Training samples belong to the update that they feed, which is the step that its metrics get.
            step = state.global_step + 1
            groups = self._groups(step, len(prompts))
            return [
                Attempt("training", name, step=step, group=group, **trace)
                for name, group, trace in zip(ids, groups, traces)
            ]
        places = [self._phases.place(str(name), self._args, state) for name in ids]
        self._scored_phase = places[-1][0]
        return [Attempt(phase, name, step=step, **trace) for name, (phase, step), trace in zip(ids, places, traces)]

    def _is_cut_off(self, tokens: Sequence[int]) -> bool:
        return len(tokens) == getattr(self._args, "max_completion_length", None) and tokens[-1] not in self._end_tokens

    def _groups(self, step: int, count: int) -> list[str]:
        """TRL lays the ranks' completions end to end, and takes each `num_generations` of them as a group."""
        first = self._sampled[step] + self._args.process_index * count
        self._sampled[step] += self._args.world_size * count
        size = getattr(self._args, "num_generations", 1)
        return [f"{step}.{index // size + 1}" for index in range(first, first + count)]


@dataclass
class _Batch:
    completions: Any
    attempts: list[Attempt]
    # Both by a function's place in the list.
    asked: set[int] = field(default_factory=set)
    scores: dict[int, list[Any]] = field(default_factory=dict)


@dataclass
class _Scoring:
    """The functions of one call of `track`."""

    names: list[str]
    passed: Passes | None
    # They are all that the trainer has, so its weights are theirs.
    is_whole: bool
    batch: _Batch | None = None

    def judge(self, batch: _Batch, weights: Sequence[float] | None) -> None:
        weights = weights if weights and self.is_whole else [1] * len(self.names)
        if len(weights) != len(self.names):
            raise ValueError(NOT_ALL)
        names = [name if self.names.count(name) == 1 else f"{name} {at + 1}" for at, name in enumerate(self.names)]
        for attempt, *scores in zip(batch.attempts, *(batch.scores[place] for place in range(len(names)))):
            # As in TRL, None or NaN means that the function does not apply.
            known = {place: score for place, score in enumerate(scores) if score is not None and score == score}
            if not known:
                attempt.error("The reward function gave no reward for this completion.")
                continue
            parts = {"reward_parts": {names[place]: score for place, score in known.items()}} if len(names) > 1 else {}
            passed = self.passed(known[0]) if self.passed and 0 in known else None
            attempt.result(passed=passed, reward=sum(weights[place] * score for place, score in known.items()), **parts)


class _Phases:
    """Tells the phases of a trainer's evaluations apart. The tasks of the baseline are the held-out ones."""

    def __init__(self) -> None:
        self.in_training = False
        self._held_out: set[str | None] = set()
        # The script scored no baseline, so `eval_on_start` and the last step's evaluation are all that there may be.
        self._left_to_trainer = False
        # Training goes on from a checkpoint, and an earlier start scored the baseline.
        self._baseline_elsewhere = False
        # The last step at which an evaluation during training counted for the verdict.
        self._counted_step: int | None = None

    def begin_training(self, step: int) -> None:
        self.in_training, self._left_to_trainer = True, not self._held_out
        self._baseline_elsewhere = bool(step) and not self._held_out

    def may_stand_in(self, task: str) -> bool:
        return self.in_training and (task in self._held_out or self._baseline_elsewhere)

    def place(self, task: str | None, args: Any, state: Any) -> tuple[str, int | None]:
        """The phase and step of an attempt that is not trained on."""
        step = state.global_step
        if step == 0 and (self._left_to_trainer or not self.in_training):
            self._held_out.add(task)
            return "baseline", step
        if self.in_training:
            # Choosing a checkpoint, or when to stop, by the held-out tasks makes each such score a look at them.
            counts = args.metric_for_best_model or (self._left_to_trainer and step >= state.max_steps)
            if not (step and counts and task in self._held_out):
                return "validation", step
            self._counted_step = step
        elif self._held_out and task not in self._held_out:
            return "validation", step
        elif self._counted_step and args.load_best_model_at_end:
            # These weights are of an earlier step. Attempts with no step come after all steps.
            return "evaluation", None
        elif step == self._counted_step:
            return "validation", step
        return "evaluation", step


def _name_of(function: RewardFunction) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return getattr(inner, "__name__", type(inner).__name__)


def _trace(prompt: Any, completion: Any) -> dict[str, Any]:
    if isinstance(prompt, list) and isinstance(completion, list):
        return {"messages": [*prompt, *completion]}
    return {"input": prompt, "output": completion}


def _is_async(function: RewardFunction) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
