"""The environment of rendered formulas."""

from itertools import islice
from random import Random

import pytest

from environments.adapters.formulas.adapter import Formulas, formula, picture_of, symbols
from environments.episodes import Reply, Task

SHOWN = r"\frac{3x}{\beta} + y^{2}"


@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        (r" \frac{3x}{\beta}+y^2", True),
        (r"$$\dfrac{3 x}\beta \, + y^{2}$$.", True),
        ("```latex\n\\[ \\frac{3x}{\\beta} + y^{2} \\]\n```", True),
        (r"\frac{3}{x\beta} + y^{2}", False),
        (r"\frac{3x}{\beta} + y_{2}", False),
        (r"\frac{3x}{b} + y^{2}", False),
        (r"\frac{3x}{\beta} + Y^{2}", False),
        (rf"{SHOWN} or \frac{{3x}}{{\beta}} - y^2", False),
    ],
)
def test_a_reply_passes_only_if_it_would_be_drawn_the_same(reply, passes):
    judgement = Formulas("read", {}, None).episode(Task("", SHOWN)).step(Reply(reply))
    assert judgement.outcome == ("passed" if passes else "failed")
    assert judgement.reward == 1 if passes else 0 < judgement.reward < 0.5


def test_a_formula_is_one_task_whichever_seed_draws_it():
    environment = Formulas("read", {"terms": 1}, None)
    tasks = [task for seed in (0, 1) for task in islice(environment.tasks(seed), 40)]
    assert len({task.id for task in tasks}) == len({task.expected for task in tasks}) < len(tasks)
    assert not any(task.expected in task.text for task in tasks)


def test_nested_formulas_can_be_drawn_and_differ_in_their_symbols():
    formulas = {formula(Random(seed), 2, 3) for seed in range(200)}
    assert len({tuple(symbols(each)) for each in formulas}) == len(formulas)
    assert picture_of(max(formulas, key=len)).getextrema() == (0, 255)
