"""The real data is gated, so the documents are generated. The scorer that it is compared with is OfficeQA's own."""

import runpy
from collections import Counter
from random import Random

import pytest
from playwright.sync_api import expect

from environments.adapters.officeqa.scoring import final_answer, is_right
from environments.check import check_environment
from environments.host.client import HostedEnvironment
from tests.acceptance.frameworks import kit
from tests.adapters.test_officeqa import researcher
from tests.support.browser import screenshot
from tests.support.officeqa import write_officeqa

NUMBERS = (
    "0 0.0 7 8 100 101 152 260 543 1977 2023 1,977 152,260 8,152,260 152260 1,23 12.5 12.50 0.866 .5 5. 7,046,001.98"
)
DRESSES = ("{}", "{}", "{}", "${}", "-{}", "−{}", "({})", "( $ {} )", "{}%", "{} million", "{} Billions", "{} k", "€{}")
WORDS = ("March", "april", "Trust Fund", "trust  fund (TF)", '"Ohio"', "a", "percent", "hundreds", "about", "m", "%")
JOINS = (", ", ",", " ", " and ", " , ", "-", "; ", "\n", " million % ")
FRAMES = ("{}",) * 6 + ("[{}]",) * 4 + ("x [{}]", "[{}] in 1950", "<b>{}</b>", " {}.", "Unable to determine {}", "'{}'")
TAGS = ("{}",) * 4 + (
    "So.\n<FINAL_ANSWER>\n{}\n</FINAL_ANSWER> 3",
    "<final_answer>1</final_answer><final_answer>{}</final_answer></final_answer>",
    "<FINAL_ANSWER><FINAL_ANSWER>{}</FINAL_ANSWER>",
    "<FINAL_ANSWER>{}",
    "{}" + " and so on" * 24,
)
PAIRS = 100_000
HOUR = 3600


@pytest.fixture(scope="module")
def score_answer():
    return runpy.run_path(str(kit.checkout("officeqa") / "reward.py"))["score_answer"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_officeqa(tmp_path_factory.mktemp("inputs") / "officeqa").parent


def pairs(draw):
    """References, and replies that mostly have the same items in another dress."""

    def item():
        return draw.choice(WORDS if draw.random() < 0.25 else NUMBERS.split())

    def written(items):
        dressed = (
            each if each in WORDS else draw.choice(DRESSES[: draw.choice((1, 99))]).format(each) for each in items
        )
        return draw.choice(FRAMES).format(draw.choice(JOINS[: draw.choice((2, 99))]).join(dressed))

    while True:
        items = [item() for _ in range(draw.choice((1, 1, 2, 3)))]
        others = draw.choice((items, items, items, items[::-1], [*items, item()], items[1:], [item(), *items[1:]]))
        yield written(items), draw.choice(TAGS).format(written(others)), draw.choice((0, 0, 0.01, 0.05, 1))


def test_the_rule_gives_the_same_scores_as_the_published_scorer(score_answer):
    scores = Counter()
    for _, (expected, reply, tolerance) in zip(range(PAIRS), pairs(Random(0)), strict=False):
        scores[theirs := score_answer(expected, reply, tolerance)] += 1
        assert is_right(expected, final_answer(reply), tolerance) == theirs, (expected, reply, tolerance)
    print(f"\nOfficeQA: the same score for {PAIRS:,} replies, of which {scores[1.0]:,} are right.")
    assert min(scores.values()) > PAIRS / 10


def test_players_get_the_published_scorers_rewards(inputs, score_answer):
    with HostedEnvironment("officeqa", "pro", {"tolerance": 0.01}, inputs=inputs) as hosted:
        tasks = kit.first_tasks(hosted, 8)
        episodes = kit.assert_scripted_passes(hosted, tasks, researcher) + kit.assert_silent_fails(hosted, tasks)
        for factor in (1.005, 1.02):
            episodes += kit.played_by(hosted, tasks, lambda each, by=factor: f"{by * _value(each.task):.1f}")
        assert check_environment(hosted).problem is None
    kit.assert_same_rewards(
        episodes, [score_answer(each.task.expected, each.replies[-1].text, 0.01) for each in episodes]
    )


@pytest.mark.timeout(HOUR)
def test_a_console_lets_one_try_it_and_scores_the_real_model_but_never_trains(new_stack, browse_stack, inputs):
    stack = new_stack(env={"HELDOUT_INPUT_FOLDERS": f"officeqa={inputs / 'officeqa'}"}).start()
    page, api = browse_stack(stack, "/catalog/officeqa.pro/"), stack.api
    screenshot(page, "officeqa-entry")
    page.get_by_role("button", name="Try it").click()
    page.get_by_label("Arguments of search").fill('{"query": "Mint 1942"}', timeout=1000 * HOUR)
    page.get_by_role("button", name="Call search").click()
    expect(page.locator(".transcript")).to_contain_text("treasury_bulletin_1942_01", timeout=60_000)
    screenshot(page, "officeqa-try-it")

    sizes = {"defaults": {"tasks": 2}, "qualification": {"tasks": 2}, "prompt": {"max_new_tokens": 48, "max_turns": 2}}
    recipe = api.post("recipes/", json={"id": "office", "environment": {"catalog": "officeqa.pro"}, **sizes}).json()[
        "id"
    ]
    qualifying = api.post(f"recipes/{recipe}/qualify/").json()
    api.comparison(qualifying, HOUR)
    assert api.read(f"recipes/{recipe}/")["available"], api.log(qualifying)[-3000:]
    assert api.post("runs/", json={"recipe": recipe, "mode": "train_and_compare"}).status_code == 400
    run = api.launch(recipe=recipe, mode="evaluate")
    comparison, run = api.comparison(run, HOUR), api.run(run)
    assert (run["status"], comparison["trust"]) == ("succeeded", "verified"), api.log(run)[-3000:]
    assert [(each["attempts"], each["errors"]) for each in run["phases"].values() if each["attempts"]] == [(2, 0)]


def _value(task):
    return int(task.expected.replace(",", ""))
