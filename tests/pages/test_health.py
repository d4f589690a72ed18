import pytest

from runs.actions.ingest import ingest
from tests.pages.reading import address, report_steps, text_of
from tests.support.runs import completion, external_run

NOTHING = "There is nothing to learn from"


@pytest.fixture
def page_after(web, owner):
    run = external_run(owner)

    def report(*arguments, **values):
        report_steps(run, *arguments, **values)
        return text_of(web(owner).get(address("run", run)))

    return report


def test_a_few_steps_without_contrast_are_no_cause_for_a_warning(page_after):
    page = page_after(range(4), ["failed"] * 2, no_contrast_share=1)
    assert "No-contrast groups 100.0%" in page
    assert NOTHING not in page


def test_staleness_and_idle_time_are_charted(page_after):
    page = page_after(range(3), ["failed"] * 2, staleness=2, trainer_idle_share=0.25, sampler_idle_share=0.5)
    assert all(reading in page for reading in ("Staleness 2", "Trainer idle 25.0%", "Sampler idle 50.0%"))


@pytest.mark.parametrize(("outcome", "advice"), [("failed", "easier tasks"), ("passed", "harder tasks")])
@pytest.mark.parametrize("values", [{"no_contrast_share": 1}, {"frac_reward_zero_std": 1}, {}])
def test_many_steps_without_contrast_get_a_warning_with_advice(page_after, values, outcome, advice):
    page = page_after(range(6), [outcome] * 2, **values)
    assert NOTHING in page
    assert advice in page


@pytest.mark.parametrize("name", ["truncation_rate", "completions/clipped_ratio", "train/completions/clipped_ratio"])
def test_the_advice_is_about_the_limit_when_replies_are_cut_off(page_after, name):
    page = page_after(range(6), ["failed"] * 2, no_contrast_share=1, **{name: 0.9})
    assert "90% of replies were cut off: allow longer ones" in page
    assert "easier" not in page


def test_attempts_that_are_marked_as_cut_off_get_the_same_advice(web, owner):
    run = external_run(owner)
    cut_off = {"reward": 0, "grading": {"truncated": True}}
    ingest(run.id, [completion("training", f"train/{step}", "failed", step=step, **cut_off) for step in range(6)])
    assert "100% of replies were cut off" in text_of(web(owner).get(address("run", run)))


def test_the_warning_goes_when_contrast_returns(page_after):
    assert NOTHING in page_after(range(20), ["failed"] * 2, no_contrast_share=1)
    assert NOTHING not in page_after(range(20, 23), no_contrast_share=0.5)


def test_errors_alone_say_nothing_of_contrast(page_after):
    assert NOTHING not in page_after(range(10), ["error"])


def test_stale_weights_and_truncation_get_warnings(page_after):
    page = page_after(range(5), logprob_gap=0.01, truncation_rate=0.9)
    assert "90% of replies in the last 5 steps ran out of tokens" in page
    assert "disagree" not in page
    assert "The sampler and the trainer disagree" in page_after([5], logprob_gap=0.8)


def test_readings_that_are_not_finite_do_not_break_the_page(page_after):
    page_after([0], entropy="Infinity", no_contrast_share="NaN")
    assert "Entropy -Infinity" in page_after(range(1, 6), entropy="-Infinity", no_contrast_share="NaN")
