"""An environment that `load_environment` makes, as verifiers has them up to 0.3."""

import copy
import json
import logging
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import httpx
import openai
import verifiers as vf
from verifiers.clients import resolve_client
from verifiers.types import ClientConfig

from environments.adapters.model_calls import judged
from environments.adapters.samples import Sample, Samples, question_in
from environments.adapters.verifiers import VerifiersOptions
from environments.episodes import EnvironmentFailure, Judgement

# What the model itself can cause. The library scores such an episode, and so does Heldout.
MODELS_FAULTS = ("EmptyModelResponseError", "OverlongPromptError", "ToolError", "ToolParseError", "ToolCallError")
OUTAGES = (OSError, ImportError, httpx.HTTPError, openai.OpenAIError)
NO_LIMIT_SECONDS = 7 * 86400

_raised: ContextVar[list[BaseException]] = ContextVar("raised")


class _Watcher(logging.Handler):
    """The library logs what a reward function raises, and pays 0."""

    def emit(self, record: logging.LogRecord) -> None:
        if (error := sys.exc_info()[1]) and "reward function" in record.getMessage():
            _raised.get([]).append(error)


class ClassicEnvironment:
    capacity = None

    def __init__(self, name: str, options: VerifiersOptions, url: str) -> None:
        if options.env or options.held_out_args is not None:
            raise EnvironmentFailure(f"{name} is made by load_environment, so it takes neither env nor held_out_args.")
        self._options, self._env = options, vf.load_environment(name, **options.args)
        if getattr(self._env, "requires_group_rollouts", False):
            raise EnvironmentFailure(f"{name} rewards a group of attempts as a whole, which Heldout does not support.")
        # `get_eval_dataset` would give the training set where there is no other.
        sides = [list(map(_sample, rows or ())) for rows in (self._env.build_dataset(), self._env.build_eval_dataset())]
        self.samples = Samples(options, *sides)
        config = ClientConfig(api_base_url=url, api_key_var="NO_KEY", max_retries=0, timeout=NO_LIMIT_SECONDS)
        self._client = resolve_client(config)
        logging.getLogger("verifiers").addHandler(_Watcher(logging.ERROR))

    async def play(self, row: dict[str, Any], model: str) -> Judgement:
        raised: list[BaseException] = []
        _raised.set(raised)
        output = await self._env.run_rollout(copy.deepcopy(row), self._client, model, {})
        if (error := output.get("error")) and error["error"] not in MODELS_FAULTS:
            raise EnvironmentFailure(f"The environment failed: {error.get('error_chain_repr') or error}")
        # An unreachable judge is no wrong answer. A function that cannot read a reply is how many say that it is one.
        if outage := next((each for error in raised for each in _causes(error) if _is_outage(each)), None):
            raise EnvironmentFailure(f"A reward function failed: {outage!r:.500}")
        scores = ", ".join(f"{name} {value:g}" for name, value in output["metrics"].items())
        notes = [f"The episode ended with {error['error']}."] if error else []
        notes += [f"A reward function raised {each!r:.200}, which counts as 0." for each in raised]
        return judged(output["reward"], self._options.pass_at, " ".join([f"Its rubric gave: {scores}.", *notes]))

    def close(self) -> None:
        """The library clears up at exit, and its sandbox goes with the process."""


def _sample(row: dict[str, Any]) -> Sample:
    plain = json.loads(json.dumps(row, default=str))
    answer = plain.get("answer")
    text = answer if isinstance(answer, str) else "" if answer is None else json.dumps(answer)
    rest = {name: value for name, value in plain.items() if name not in ("example_id", "prompt")}
    return Sample(row, question_in(plain["prompt"]), text, rest)


def _is_outage(error: BaseException) -> bool:
    """NLTK raises a plain `LookupError` for data that it could not download."""
    return isinstance(error, OUTAGES) or type(error) is LookupError


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
