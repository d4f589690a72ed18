"""A launch may change the reply limit, and its verdict then allows for the replies that were cut off."""

import pytest

from environments.episodes import Reply
from recipes.actions.launch import reproduce
from runs.models import Run
from tests.evidence import builders
from tests.evidence.builders import ScriptedJob, comparison, exported, make_available, managed_launch
from tests.plans.forms import submit
from tests.support.runs import QUICKSTART


@pytest.fixture
def run_with(owner, monkeypatch):
    """A run of 40 tasks that gains only on those whose baseline reply was cut off."""

    def deliver(cut_off, **settings):
        monkeypatch.setattr(builders, "untrained", lambda index, task: Reply(task.expected, truncated=index < cut_off))
        run = managed_launch(owner, settings={"tasks": 40, "steps": 2, **settings})
        return ScriptedJob(run, lambda index, task: Reply(f"So {task.expected}")).deliver()

    return deliver


@pytest.mark.parametrize(("cut_off", "verdict"), [(30, "inconclusive"), (15, "improved")])
def test_a_launchs_own_limit_earns_no_gain_where_it_would_not_have_qualified(
    api, owner, run_with, verify, cut_off, verdict
):
    run = run_with(cut_off, max_new_tokens=8)
    found = comparison(api(owner), run)
    assert (found["verdict"], found["trust"], found["warning_codes"]) == (verdict, "verified", ["gain_from_cut_off"])
    assert f"The limit of 8 tokens cut off {cut_off} of 40 replies in the baseline" in found["detail"]
    assert verify(exported(api(owner), run)).status == 0
    assert reproduce(owner, run, {"spending_limit": "1"}).config["max_new_tokens"] == 8


def test_where_brevity_is_the_recipes_aim_it_is_a_gain(api, owner, run_with):
    found = comparison(api(owner), run_with(30))
    assert (found["verdict"], found["warning_codes"], found["cut_off"]) == ("improved", [], None)


def test_the_form_changes_the_limit_of_the_job_and_not_the_recipe(web, owner):
    make_available(owner)
    assert submit(web(owner), f"/recipes/{QUICKSTART}/", max_new_tokens="1,024").status_code == 302
    job = Run.objects.get(managed__is_qualification=False).managed.job
    assert (job.recipe.prompt.max_new_tokens, job.tuned_recipe.prompt.max_new_tokens) == (24, 1024)
