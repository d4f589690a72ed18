import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection

from recipes.models import Draft
from runs.models import Run
from runs.queries.spending import spending_of
from teams.models import Membership, Role
from tests.plans.forms import fields_of, submit, text_of
from tests.support.runs import QUICKSTART, make_worker, mark_qualified

DRAFTS = "/api/v1/drafts/"
PLAN = {"environment": "textarena.wordle", "model_label": "my-model", "task_target": 500, "spending_limit": "7.20"}
HTMX = {"HX-Request": "true"}


def make_draft(client, **choices):
    response = client.post(DRAFTS, choices)
    assert response.status_code == 201, response.json()
    return response.json()["id"]


def test_create_read_change_and_delete(api, viewer):
    client = api(viewer)
    url = f"{DRAFTS}{make_draft(client, **PLAN)}/"
    assert client.get(url).json().items() >= (PLAN | {"version": 1, "recipe": None}).items()
    changed = client.patch(url, {"task_target": None, "name": "Words"}).json()
    assert changed.items() >= (PLAN | {"task_target": None, "name": "Words", "version": 2}).items()
    assert client.get(DRAFTS).json() == {"results": [changed], "next": None}
    assert client.delete(url).status_code == 204
    assert client.get(url).status_code == 404


@pytest.mark.parametrize(
    "bad", [{"environment": "x"}, {"recipe": "x"}, {"task_target": 0}, {"spending_limit": "1,5"}, {"limit": "1"}]
)
def test_a_bad_choice_is_named_and_changes_nothing(api, member, bad):
    client = api(member)
    url = f"{DRAFTS}{make_draft(client)}/"
    for response in (client.post(DRAFTS, bad), client.patch(url, bad | {"name": "new"})):
        assert (response.status_code, response.json()["field"]) == (400, *bad)
    assert Draft.objects.get().name is None


def test_a_draft_is_private_to_its_account_within_its_team(api, web, member, owner, outsider):
    draft = make_draft(api(member), **PLAN)
    elsewhere = Membership.objects.create(user=member.user, team=outsider.team, role=Role.OWNER)
    for client in map(api, (owner, outsider, elsewhere)):
        assert client.get(DRAFTS).json()["results"] == []
        calls = [(client.get, ""), (client.patch, ""), (client.delete, ""), (client.get, "export/")]
        assert {call(f"{DRAFTS}{draft}/{route}").status_code for call, route in calls} == {404}
    for url in (f"/drafts/{draft}/", f"/drafts/{draft}/review/", f"/new/?draft={draft}"):
        assert web(owner).get(url).status_code == 404


def test_planning_allocates_and_reserves_nothing(api, web, member):
    make_worker()
    draft = make_draft(api(member), **PLAN)
    text = text_of(web(member).get(f"/drafts/{draft}/review/"))
    assert "The spending limit lasts 2h" in text
    assert "Install the textarena extra" in text and "Launch" not in text
    assert not Run.objects.exists()
    assert spending_of(member.team).reserved == 0


def test_the_review_lists_what_would_block_the_launch(api, member):
    member.team.monthly_budget = Decimal(5)
    member.team.save()
    client = api(member)
    draft = make_draft(client, environment="officeqa", mode="train_and_compare", spending_limit="6")
    review = client.get(f"{DRAFTS}{draft}/review/").json()
    assert [blocker["field"] for blocker in review["blockers"]] == ["environment", "spending_limit"]
    assert review["estimate"] is None
    assert client.post(DRAFTS, {"environment": "officeqa"}).json()["mode"] == "evaluate"


def test_open_custom_workload_carries_the_choices(api, web, member):
    draft = make_draft(api(member), **PLAN, name="Words")
    submit(web(member), f"/new/?draft={draft}", command="python play.py")
    assert Run.objects.get().request.items() >= (PLAN | {"name": "Words"}).items()
    assert api(member).post(f"{DRAFTS}{draft}/launch/").status_code == 409


def test_a_draft_launches_its_recipe_once_it_is_available_and_as_it_was_reviewed(api, web, member):
    make_worker()
    client, page = api(member), web(member)
    draft = make_draft(client, recipe=QUICKSTART, task_target=64, spending_limit="2")
    assert client.post(f"{DRAFTS}{draft}/launch/").status_code == 409
    assert f"/drafts/{draft}/launch/" not in page.get(f"/drafts/{draft}/review/").text

    mark_qualified(member)
    reviewed = fields_of(page.get(f"/drafts/{draft}/review/"))
    client.patch(f"{DRAFTS}{draft}/", {"spending_limit": "3"})
    assert page.post(f"/drafts/{draft}/launch/", reviewed).status_code == 409

    reviewed = fields_of(page.get(f"/drafts/{draft}/review/"))
    first, second = (page.post(f"/drafts/{draft}/launch/", reviewed) for _ in range(2))
    run = Run.objects.get(managed__is_qualification=False)
    assert first.url == second.url == f"/runs/{run.id}/"
    assert (run.plan["evaluation"], run.spending_limit) == (64, 3)


@pytest.mark.parametrize("choice", [{"model_label": "my-model"}, {"environment": "miniwob"}])
def test_a_recipe_never_stands_in_for_another_model_or_environment(api, member, choice):
    make_worker()
    mark_qualified(member)
    client = api(member)
    draft = make_draft(client, recipe=QUICKSTART, spending_limit="2", **choice)
    assert [each["field"] for each in client.get(f"{DRAFTS}{draft}/review/").json()["blockers"]] == [*choice]
    assert client.post(f"{DRAFTS}{draft}/launch/").status_code == 400


def test_autosave_keeps_what_it_can_read(api, web, member):
    client, url = web(member), f"/drafts/{make_draft(api(member), **PLAN)}/"
    typed = fields_of(client.get(url)) | {"task_target": "1,000", "spending_limit": "1,5", "review": "1"}
    response = client.post(url, typed, headers=HTMX)
    assert "Planned spending limit: “1,5” is ambiguous" in text_of(response)
    assert "HX-Redirect" not in response
    assert Draft.objects.values_list("task_target", "spending_limit").get() == (1000, Decimal("7.20"))


def test_a_second_tab_must_choose_before_it_overwrites(api, web, member):
    client, url = web(member), f"/drafts/{make_draft(api(member), **PLAN)}/"
    opened = fields_of(client.get(url))
    for _ in range(2):
        assert "All changes saved" in text_of(client.post(url, opened | {"model_label": "first"}, headers=HTMX))

    second = opened | {"model_label": "second"}
    conflict = client.post(url, second, headers=HTMX)
    assert "In this tab Model label first second Load" in text_of(conflict)
    assert client.post(url, second | fields_of(conflict)).status_code == 409
    assert client.post(url, second | {"version": ""}).status_code == 409
    assert Draft.objects.get().model_label == "first"
    client.post(url, second | {"overwrite": "2"}, headers=HTMX)
    assert Draft.objects.get().model_label == "second"


@pytest.mark.django_db(transaction=True)
def test_of_simultaneous_changes_to_one_version_one_wins(api, member):
    url = f"{DRAFTS}{make_draft(api(member))}/"

    def change(numbered):
        try:
            return numbered[1].patch(url, {"name": f"tab {numbered[0]}", "version": 1}).status_code
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(change, enumerate([api(member) for _ in range(4)])))
    assert sorted(statuses) == [200, 409, 409, 409]
    assert Draft.objects.get().name == f"tab {statuses.index(200)}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_imports_into_another_account(api, web, member, outsider, encoding):
    draft = make_draft(api(member), **PLAN, name='Größe "1"\r\n/', notes="a\nb")
    export = api(member).get(f"{DRAFTS}{draft}/export/")
    assert (export.json()["format"], export.json()["format_version"]) == ("heldout.draft", 1)
    assert export.content == web(member).get(f"/drafts/{draft}/export/").content

    web(outsider).post("/drafts/import/", {"file": SimpleUploadedFile("d.json", export.text.encode(encoding))})
    client = api(outsider)
    assert client.post(f"{DRAFTS}import/", export.json()).status_code == 201
    copies = [client.get(f"{DRAFTS}{row['id']}/export/").json() for row in client.get(DRAFTS).json()["results"]]
    assert copies == [export.json()] * 2


def test_an_import_keeps_an_environment_that_this_console_lacks(api, web, member):
    document = {"format": "heldout.draft", "format_version": 1, "environment": "newer"}
    url = f"/drafts/{api(member).post(f'{DRAFTS}import/', document).json()['id']}/"
    submit(web(member), url, name="Opened")
    assert Draft.objects.values_list("name", "environment").get() == ("Opened", "newer")
    assert "The catalog has no environment 'newer'." in text_of(web(member).get(f"{url}review/"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"name: x", "The file is not JSON"),
        (b"\xff\x00\xfe", "The file is not JSON"),
        (b"[]", "not a draft that Heldout exported"),
        (json.dumps({"format": "heldout.draft", "format_version": 2, "new": 1}).encode(), "format version 2"),
        (json.dumps({"format": "heldout.draft", "format_version": 1, "task_target": -1}).encode(), "Task target"),
        (b" " * (2**20 + 1), "limited to 1 MiB"),
    ],
    ids=["yaml", "binary", "list", "newer", "bad-field", "large"],
)
def test_a_file_that_is_no_draft_is_refused_with_its_cause(web, member, content, cause):
    response = web(member).post("/drafts/import/", {"file": SimpleUploadedFile("d.json", content)})
    assert cause in text_of(response)
    assert not Draft.objects.exists()


def test_a_draft_that_was_read_can_be_sent_back_whole_but_only_once(api, member):
    client = api(member)
    url = f"{DRAFTS}{make_draft(client, **PLAN)}/"
    read = client.get(url).json()
    assert client.patch(url, read | {"name": "first"}).json()["version"] == 2
    assert client.patch(url, read | {"name": "second"}).status_code == 409


def test_a_half_typed_value_does_not_hide_another_tabs_change_to_it(api, web, member):
    draft_id = make_draft(api(member), **PLAN)
    url, client = f"/drafts/{draft_id}/", web(member)
    stale = fields_of(client.get(url))
    api(member).patch(f"{DRAFTS}{draft_id}/", {"spending_limit": "2"})
    assert "changed somewhere else" in text_of(client.post(url, stale | {"spending_limit": "$"}, headers=HTMX))
