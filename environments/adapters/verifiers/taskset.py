"""A taskset of verifiers' current interface, played by one of its harnesses."""

from contextlib import AsyncExitStack
from itertools import islice
from typing import Any

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.utils import loaders

from environments.adapters.model_calls import begin, judged
from environments.adapters.samples import Sample, Samples, question_in
from environments.adapters.verifiers import VerifiersOptions
from environments.adapters.verifiers.scripts import run_scripts_here
from environments.episodes import EnvironmentFailure, Judgement

CLOSING_SECONDS = 5


class TasksetEnvironment:
    def __init__(self, name: str, options: VerifiersOptions, url: str) -> None:
        self._options, self.capacity = options, options.sessions
        self._env = loaders.load_environment(_config(name, options.args, options.env))
        if self._env.taskset.task_type().NEEDS_CONTAINER:
            raise EnvironmentFailure(f"{name} needs a container, and a package's sandbox has no engine.")
        held_out = []
        if options.held_out_args is not None:
            other = _config(name, options.args | options.held_out_args, options.env).taskset
            held_out = self._samples(loaders.load_taskset(other))
        self.samples = Samples(options, self._samples(self._env.taskset), held_out)
        self._client = EvalClientConfig(base_url=url, api_key_var="NO_KEY")
        run_scripts_here()
        self._serving = AsyncExitStack()
        begin(self._serving.enter_async_context(self._env.serving())).result()

    async def play(self, task: Any, model: str) -> Judgement:
        [slot] = self._env.slots(task)
        episode = await self._env.run_slot(slot, ModelContext(model=model, client=self._client))
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise EnvironmentFailure(f"The environment failed: {errors[-1].message[-1500:] if errors else 'no cause'}")
        if len(episode.traces) != 1:
            raise EnvironmentFailure("The episode has several agents' runs, and Heldout takes one reward for it.")
        [trace] = episode.traces
        if not trace.rewards or None in trace.rewards.values():
            raise EnvironmentFailure("The environment left a reward of the episode unscored.")
        scores = ", ".join(f"{name} {reward.score:g}" for name, reward in trace.rewards.items())
        return judged(trace.reward, self._options.pass_at, f"Its rewards gave: {scores}.")

    def close(self) -> None:
        begin(self._serving.aclose()).result(CLOSING_SECONDS)

    def _samples(self, taskset: Any) -> list[Sample]:
        return list(map(_sample, islice(taskset, self._options.most_tasks if taskset.INFINITE else None)))


def _config(name: str, args: dict[str, Any], env: dict[str, Any]) -> Any:
    given = env | {"taskset": args | {"id": name}}
    roles = agent_config_fields(loaders.resolve_env_config(dict(given)))
    if len(roles) != 1:
        raise EnvironmentFailure(f"{name} has several agents ({', '.join(roles)}), and Heldout plays one.")
    [(role, agent)] = roles.items()
    # The library's defaults are a cloud sandbox and a shell. Here a shell could read the tasks' answers.
    own: dict[str, Any] = {"runtime": {"type": "subprocess"}}
    if agent.harness is None and loaders.default_harness_id(name) == "bash":
        own["harness"] = {"id": "null"}
    return loaders.resolve_env_config(given | {role: env.get(role, {}) | own})


def _sample(task: Any) -> Sample:
    data = task.data.model_dump(mode="json", exclude={"idx", "id", "name"})
    answer = data.get("answer")
    return Sample(task, question_in(data["prompt"]), answer if isinstance(answer, str) else "", data)
