"""The client's callback in a real TRL trainer, and the verdict that its events give."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from heldout.reporting import PROCESS
from heldout.trl import HeldoutCallback
from tests.evidence.builders import comparison, reported_run
from tests.training.tiny import tiny_policy

TRAINING, VALIDATION, HELD_OUT = (
    Dataset.from_list([{"prompt": [{"role": "user", "content": f"{n}+1"}], "skill": "ab"[n % 2]} for n in numbers])
    for numbers in (range(10, 14), range(20, 22), range(30, 34))
)


def even(completion_ids, **columns):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


class Script:
    def __init__(self, folder):
        self._folder = folder

    def trainer(self, eval_dataset=HELD_OUT, rewards=even, column=None, **settings):
        sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_completion_length": 2}
        steps = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "logging_steps": 1, "save_strategy": "no"}
        quick = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
        settings = sizes | steps | quick | {"num_generations": 2, "num_generations_eval": 1} | settings
        policy, callback = tiny_policy(), HeldoutCallback(environment_column=column)
        return GRPOTrainer(
            model=policy.model,
            processing_class=policy.tokenizer,
            reward_funcs=callback.track(rewards, passed=bool),
            callbacks=[callback],
            train_dataset=TRAINING,
            eval_dataset=eval_dataset,
            args=GRPOConfig(self._folder / "out", report_to=[], **settings),
        )

    @property
    def events(self):
        return [json.loads(line) for line in (self._folder / "events").read_text().splitlines()]

    def attempts(self):
        results = [each for each in self.events if each["kind"] != "metric" and each["phase"] != "training"]
        return Counter((each["phase"], each.get("step")) for each in results)


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_EVENTS", str(tmp_path / "events"))
    PROCESS.reset()
    return Script(tmp_path)


@pytest.fixture
def judged(script, api, owner):
    def figures():
        found = comparison(api(owner), reported_run(owner, script.events))
        assert (found["reason"], found["pairs"], found["missing"], found["method"]) == (None, 4, 0, "mcnemar")
        return found["step"], found["looks"]

    return figures


def test_eval_steps_are_validation_and_training_samples_have_groups(script, judged):
    trainer = script.trainer(eval_on_start=True, gradient_accumulation_steps=2, steps_per_generation=1)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    validation = {("validation", step): 4 for step in range(3)}
    assert script.attempts() == {("baseline", 0): 4, **validation, ("evaluation", 2): 4}
    assert judged() == (2, 1)
    training = [each for each in script.events if each["kind"] != "metric" and each["phase"] == "training"]
    groups = Counter((each["group"], each["task_id"]) for each in training)
    assert [group for group, _ in groups] == [f"{step}.{n}" for step in (1, 2) for n in (1, 2, 3, 4)]
    assert set(groups.values()) == {2}
    logged = [(each["phase"], each["step"]) for each in script.events if "runtime" in each.get("values", {})]
    assert logged == list(script.attempts())


def test_a_separate_validation_set_is_not_missing(script, judged):
    trainer = script.trainer(VALIDATION)
    trainer.evaluate(HELD_OUT, metric_key_prefix="test")
    trainer.train()
    trainer.evaluate()
    trainer.evaluate(HELD_OUT, metric_key_prefix="test")
    assert script.attempts() == {("baseline", 0): 4, ("validation", 1): 2, ("validation", 2): 4, ("evaluation", 2): 4}
    assert judged() == (2, 1)
    logged = [each["phase"] for each in script.events if "test_runtime" in each.get("values", {})]
    assert logged == ["baseline", "evaluation"]


def test_eval_on_start_needs_no_calls_of_the_scripts_own(script, judged):
    trainer = script.trainer(eval_on_start=True)
    trainer.train()
    assert script.attempts() == {("baseline", 0): 4, ("validation", 1): 4, ("evaluation", 2): 4}
    trainer.evaluate()
    assert judged() == (2, 1)


@pytest.mark.parametrize(("eval_dataset", "counted"), [(HELD_OUT, (None, 3)), (VALIDATION, (2, 1))])
def test_choosing_the_best_checkpoint_by_held_out_tasks_counts_as_looking(script, judged, eval_dataset, counted):
    trainer = script.trainer(eval_dataset, load_best_model_at_end=True, save_strategy="steps", save_steps=1)
    trainer.evaluate(HELD_OUT)
    trainer.train()
    trainer.evaluate(HELD_OUT)
    assert judged() == counted


@pytest.mark.parametrize("final", [False, True])
def test_the_last_steps_scores_stand_in_for_an_evaluation_that_never_comes(script, judged, monkeypatch, final):
    at_exit = []
    monkeypatch.setattr("heldout.trl.atexit", SimpleNamespace(register=at_exit.append))
    trainer = script.trainer()
    trainer.evaluate()
    trainer.train()
    if final:
        trainer.evaluate()
    at_exit.pop()()
    assert script.attempts() == {("baseline", 0): 4, ("validation", 1): 4, ("validation", 2): 4, ("evaluation", 2): 4}
    assert judged() == (2, 1)


def test_the_documented_script_needs_no_eval_steps(script, judged):
    trainer = script.trainer(eval_strategy="no")
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    assert judged() == (2, 1)


def test_a_column_names_the_environments_of_a_mix(script, api, owner):
    trainer = script.trainer(eval_on_start=True, column="skill", max_steps=1)
    trainer.train()
    rows = comparison(api(owner), reported_run(owner, script.events))["environments"]
    assert {row["name"]: row["pairs"] for row in rows} == {"a": 2, "b": 2}


def test_several_reward_functions_are_the_parts_of_one_attempt(script):
    async def high(completion_ids, **columns):
        return [ids[-1] / 1000 if place % 2 else None for place, ids in enumerate(completion_ids)]

    script.trainer(rewards=[even, high], reward_weights=[2, 0.5], eval_strategy="no", max_steps=1).train()
    attempts = [each for each in script.events if each["kind"] == "task_completed"]
    assert [sorted(each["reward_parts"]) for each in attempts] == [["even"], ["even", "high"]] * 2
    assert [each["outcome"] == "passed" for each in attempts] == [each["reward_parts"]["even"] for each in attempts]
    logged = next(each["values"] for each in script.events if "reward" in each.get("values", ()))
    assert sum(each["reward"] for each in attempts) / 4 == pytest.approx(logged["reward"])
    assert sum("grading" in each for each in attempts) / 4 == logged["completions/clipped_ratio"]
    assert sum(each["usage"]["completion_tokens"] for each in attempts) / 4 == logged["completions/mean_length"]


def test_an_evaluation_is_not_training_though_the_model_is_left_in_training_mode(script):
    """As Unsloth leaves it after sampling."""
    trainer = script.trainer(eval_strategy="no")
    [tracked] = trainer.reward_funcs

    def after_unsloth(**batch):
        trainer.model.train()
        try:
            return tracked(**batch)
        finally:
            trainer.model.eval()

    trainer.reward_funcs = [after_unsloth]
    trainer.evaluate()
    assert script.attempts() == {("baseline", 0): 4}
