"""With no true change, how often is there a verdict? Each trial goes through the whole evidence check.

Run this file as a module for rates over more trials.
"""

import random
from datetime import UTC, datetime
from functools import cache, partial

import numpy as np
import pytest

from runs.evidence.assessment import assess
from runs.evidence.comparison import Earlier
from runs.evidence.looks import detectable_effect, level_at
from runs.evidence.record import Record, RunFacts
from runs.evidence.selection import Selection
from runs.evidence.sides import Side
from runs.evidence.statistics import mcnemar
from runs.protocol.manifest import ResultRow, ValidationPlan

FACTS = RunFacts(id="trial", name="trial", kind="external", status="succeeded")
RECORD = Record(sealed_at=datetime(2030, 1, 1, tzinfo=UTC), run=FACTS)


@cache
def row(phase, task, outcome, attempt=1, step=None, environment=None):
    return ResultRow(
        phase=phase, task_id=str(task), outcome=outcome, attempt=attempt, step=step, environment=environment
    )


def attempts(rng, phase, chances, each=1, step=None, errors=0.0, environment=None):
    """`errors` is the share of failures that are lost as errors."""

    def outcome(chance):
        return "passed" if rng.random() < chance else "error" if errors and rng.random() < errors else "failed"

    tasks = enumerate(chances)
    return [row(phase, task, outcome(chance), n + 1, step, environment) for task, chance in tasks for n in range(each)]


def compared(baseline, evaluation, earlier=RECORD.earlier, final_step=None):
    rows = {"baseline": baseline, "evaluation": evaluation, "training": []}
    run = FACTS.model_copy(update={"final_step": final_step})
    return assess(RECORD.model_copy(update={"earlier": earlier, "run": run}), rows.get, lambda job: None).comparison


def one_attempt(rng):
    chances = [rng.random() for _ in range(60)]
    return compared(attempts(rng, "baseline", chances), attempts(rng, "evaluation", chances))


def correlated_attempts(rng):
    # Each checkpoint has its own grip on each task, so its attempts there are nearly all alike.
    before, after = ([rng.betavariate(0.3, 0.3) for _ in range(20)] for _ in range(2))
    return compared(attempts(rng, "baseline", before, 3), attempts(rng, "evaluation", after, 3))


def errors_on_failures(rng, tasks=100, each=1):
    chances = [rng.betavariate(2, 2) for _ in range(tasks)]
    return compared(attempts(rng, "baseline", chances, each), attempts(rng, "evaluation", chances, each, errors=0.5))


def best_of_five_looks(rng):
    """The worst that five looks can do: the luckiest is the one that comes last."""
    chances = [rng.betavariate(2, 2) for _ in range(40)]
    looks = [attempts(rng, "evaluation", chances) for _ in range(5)]
    looks.sort(key=lambda look: sum(each.outcome == "passed" for each in look))
    rows = [row("evaluation", each.task_id, each.outcome, 1, step) for step, look in enumerate(looks) for each in look]
    return compared(attempts(rng, "baseline", chances), rows)


def mix(rng, environments=5, tasks=40, each=1):
    sides = {"baseline": [], "evaluation": []}
    for name in range(environments):
        chances = [rng.betavariate(2, 2) for _ in range(tasks)]
        for phase, rows in sides.items():
            rows += attempts(rng, phase, chances, each, environment=str(name))
    return compared(**sides)


def chosen_checkpoint(rng, environments=2, tasks=14, each=4, checkpoints=4):
    """Each checkpoint has its own luck on each task. The luckiest on validation meets the held-out ones."""

    def scored(phase, step, chances):
        own = {name: [rng.betavariate(4 * p, 4 * (1 - p)) for p in part] for name, part in chances.items()}
        return [one for name, part in own.items() for one in attempts(rng, phase, part, each, step, environment=name)]

    validation, held_out = (
        {str(name): [rng.uniform(0.1, 0.9) for _ in range(count)] for name in range(environments)}
        for count in (4, tasks)
    )
    selection = Selection(ValidationPlan(every=1, patience=2), checkpoints)
    while step := selection.next_step:
        selection.add(step, Side(scored("validation", step, validation)))
    return compared(scored("baseline", None, held_out), scored("evaluation", selection.chosen, held_out))


def looking_until_improved(rng, runs, steps, tasks=200, final_step=None):
    """One baseline, then run after run, each evaluated step after step, until a look says `improved`.

    Returns whether one did, and whether one had p < 0.05 in its favour. No other can, so only those are checked.
    """
    draws = np.random.default_rng(rng.getrandbits(64))
    chances = draws.beta(2, 2, tasks)
    before, *looks = draws.random((1 + runs * steps, tasks)) < chances
    tempted = False

    def rows(phase, passed, step=None):
        return [row(phase, task, "passed" if each else "failed", 1, step) for task, each in enumerate(passed.tolist())]

    for number, after in enumerate(looks):
        fixed, regressed = int((after & ~before).sum()), int((before & ~after).sum())
        if fixed > regressed and mcnemar(fixed, regressed) < 0.05:
            tempted, (run, last) = True, divmod(number, steps)
            # One task stands for each earlier step, of which only the number counts.
            evaluation = [row("evaluation", 0, "failed", 1, step) for step in range(last)]
            evaluation += rows("evaluation", after, last)
            earlier = Earlier(runs=run, looks=run * steps)
            if compared(rows("baseline", before), evaluation, earlier, final_step).verdict == "improved":
                return True, True
    return False, tempted


STOPPING = {
    "50 runs": partial(looking_until_improved, runs=50, steps=1),
    "50 steps of one run": partial(looking_until_improved, runs=1, steps=50),
    "10 runs of 5 steps, the last declared": partial(looking_until_improved, runs=10, steps=5, final_step=4),
}


def simulate_stopping(trial, trials):
    rng = random.Random(0)
    return np.mean([trial(rng) for _ in range(trials)], axis=0)


# The nearer a rate is to 5%, the more trials it takes to tell the two apart.
SCENARIOS = {
    "one attempt": (one_attempt, 1000),
    "correlated attempts": (correlated_attempts, 1500),
    "errors on failures": (errors_on_failures, 150),
    "errors on failures, four attempts": (partial(errors_on_failures, tasks=25, each=4), 150),
    "best of five looks": (best_of_five_looks, 700),
    "five environments": (mix, 200),
    "the best checkpoint, two environments, four attempts": (chosen_checkpoint, 400),
}


def simulate(trial, trials):
    """The share of trials with any verdict, and the share that a bare p < 0.05 would have given one."""
    rng, verdicts, significant = random.Random(0), 0, 0
    for _ in range(trials):
        comparison = trial(rng)
        results = [comparison, *(comparison.environments or [])]
        verdicts += any(each.verdict != "inconclusive" for each in results)
        significant += any(each.p_value < 0.05 for each in results)
    return verdicts / trials, significant / trials


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_true_change_gets_a_verdict_in_at_most_one_trial_of_twenty(scenario):
    verdicts, significant = simulate(*SCENARIOS[scenario])
    assert verdicts <= 0.05
    if "errors" in scenario:
        assert significant > 0.2, "The errors should have misled the test on its own."
    if "environments" in scenario:
        assert significant > 0.05, "So many tests should have misled without the correction."


@pytest.mark.parametrize("scenario", STOPPING)
def test_stopping_at_the_first_improved_misleads_in_at_most_one_trial_of_twenty(scenario):
    misled, tempted = simulate_stopping(STOPPING[scenario], 500)
    assert misled <= 0.05 and tempted > 0.2


def test_the_chances_of_a_false_improved_add_up_to_five_percent_over_any_number_of_looks():
    levels = [level_at(look) for look in range(1, 100_000)]
    assert levels[0] == 0.05 and levels == sorted(levels, reverse=True)
    assert 0.0499 < sum(levels) / 2 <= 0.05


@pytest.mark.parametrize("look", [1, 5])
def test_the_detectable_effect_is_detected_four_times_in_five(look):
    gain = detectable_effect(200, 0.2, look)
    cells = [("failed", "passed"), ("passed", "failed"), ("passed", "passed"), ("failed", "failed")]

    def trial(rng):
        drawn = list(enumerate(rng.choices(cells, [0.1 + gain / 2, 0.1 - gain / 2, 0.2, 0.6], k=200)))
        return compared(
            [row("baseline", n, cell[0]) for n, cell in drawn],
            [row("evaluation", n, cell[1]) for n, cell in drawn],
            Earlier(looks=look - 1),
        )

    assert simulate(trial, 400)[0] == pytest.approx(0.8, abs=0.05)


def test_more_tasks_detect_less_and_too_few_detect_nothing():
    effects = [detectable_effect(tasks, 0.2) for tasks in (50, 200, 1000, 100_000)]
    assert effects == sorted(effects, reverse=True)
    # For many tasks it approaches the normal formula: (1.96 + 0.84) * sqrt(share / tasks).
    assert effects[-1] == pytest.approx(2.8016 * (0.2 / 100_000) ** 0.5, rel=0.01)
    assert [detectable_effect(*asked) for asked in ((20, 0.2), (5, 1), (0, 0.2), (200, 0))] == [None] * 4


if __name__ == "__main__":
    for (name, (trial, _)), count in zip(SCENARIOS.items(), (6000, 10_000, 600, 600, 2800, 2000, 3000), strict=True):
        verdicts, significant = simulate(trial, count)
        print(f"{name}: {verdicts:.1%} of {count:,} trials had a verdict; {significant:.1%} had p < 0.05")
    for name, trial in STOPPING.items():
        misled, tempted = simulate_stopping(trial, 10_000)
        print(f"stopping at the first `improved`, {name}: {misled:.1%} of 10,000 trials; {tempted:.1%} had p < 0.05")
