"""A team that has one of everything, for requests to name."""

import io
import json
from collections import ChainMap
from urllib.parse import urlsplit

from django.core.files.uploadedfile import SimpleUploadedFile

from environments.actions import create_task_set, store_grader_file, store_package
from environments.check.replies import grade_samples, read_samples
from recipes.actions.chats import ask, start_chat, store_answer
from recipes.actions.drafts import create_draft
from recipes.actions.endpoints import create_endpoint
from recipes.actions.harbor import import_tasks
from recipes.actions.launch import launch
from recipes.actions.packages import install_package
from recipes.actions.team_recipes import save_recipe
from recipes.models import GraderCheck, Play
from recipes.queries.plays import setup_for, worker_for
from recipes.requests import PlayRequest
from recipes.side_by_side import Answer, SideReply
from runs.actions.chart_views import save_view
from runs.actions.ingest import ingest
from runs.actions.outputs import store_output
from runs.actions.status import change_status
from runs.actions.storage import append_log, store_upload
from runs.actions.unstored import UnstoredFile, record_unstored
from runs.actions.webhooks.manage import create_webhook, send_test
from runs.protocol.vocabulary import Status
from teams.actions.credentials import create_sign_in_key, create_token
from teams.actions.members import invite
from teams.actions.secrets import set_secret
from teams.models import Role, User
from tests.evidence.builders import managed_run, zipped
from tests.harbor.builders import trial
from tests.media.files import asking, image_url, png
from tests.routes.calls import ANYONE, OUTSIDER, OWNER
from tests.support import runs
from tests.support.commands import ROOT

# In all of the team's texts. No outsider may see the word, and no page may take the tag for markup.
PRIVATE = "hush"
TAG = "<blink>"
TEXT = f"{PRIVATE}{TAG}"
PASSWORD = "plum lantern orbit"
TASKS_URL = "https://git.example/tasks.git"
RECIPE_FILE = {"id": "imported", "environment": {"catalog": "reasoning-gym.chain_sum"}}
DRAFT_FILE = {"format": "heldout.draft", "format_version": 1}


def build_world(people, caller, receiver):
    """For each actor, the values that their requests use. `caller` is the owner's API client."""
    owner = people[OWNER]
    owner.team.name = TEXT
    owner.team.save()
    shared = _runs(owner) | _team(owner, receiver) | _keys(people)
    shared |= _recipes(owner)
    shared |= _evidence(caller, shared["run_id"])
    shared |= _harbor(owner) | _eval_log()
    shared |= _own_tasks(owner)
    own = {actor: _own(member) for actor, member in people.items() if actor != OUTSIDER}
    return {actor: ChainMap(own.get(actor, own[OWNER]), shared) for actor in (*people, ANYONE)}


def _runs(owner):
    worker = runs.make_worker(slots=8)
    runs.mark_qualified(owner)
    words = {"name": TEXT, "notes": TEXT, "tags": [TEXT], "model_label": TEXT, "config": {TEXT: TEXT}}
    managed = launch(owner, {"recipe": runs.QUICKSTART, "spending_limit": "50", "name": TEXT})
    ended, other, running, lost = (runs.start(runs.queued_run(owner, **words)) for _ in range(4))
    external = runs.external_run(owner, **words)
    for run in (ended, other, running, external):
        _fill(run)
    for run in (ended, other):
        runs.finish(run)
    record_unstored(ended.id, [UnstoredFile(path, 1, TEXT) for path in ("model.pt", TEXT)])
    runs.finish(runs.start(managed), Status.FAILED, TEXT)
    change_status(lost.id, expect=[Status.RUNNING], to=Status.LOST, reason=TEXT)
    named = {
        "run_id": ended,
        "other": other,
        "running": running,
        "lost": lost,
        "external": external,
        "managed": managed,
        "trained": managed_run(owner, tasks=2, steps=1, name=TEXT),
    }
    chat = start_chat(owner, named["trained"], {"spending_limit": "50"})
    turn = ask(owner, named["trained"], {"message": TEXT})
    store_answer(chat, Answer(turn=turn.id, side="base", reply=SideReply(text=TEXT, tokens=1, seconds=1)))
    return {name: str(run.id) for name, run in named.items()} | {
        "turn_id": turn.id,
        "conversation": str(turn.conversation),
        "view_id": str(save_view(owner, TEXT, f"run={ended.id}").id),
        "pair": [str(ended.id), str(other.id)],
        "seq": ended.attempts.filter(has_trace=True).earliest("seq").seq,
        "series_id": ended.metric_series.first().id,
        "path": "result.txt",
        "sha256": ended.media_uses.get().sha256,
        "worker_id": str(worker.id),
        "recipe_id": runs.QUICKSTART,
        "entry_id": "officeqa",
    }


def _recipes(owner):
    recipe, _ = save_recipe(owner, RECIPE_FILE | {"id": "own", "title": TEXT, "prompt": {"system": TEXT}})
    settings = {"overrides": {"temperature": [1, 2]}}
    sweep = launch(owner, {"recipe": runs.QUICKSTART, "spending_limit": "50", "name": TEXT, "settings": settings})
    return {
        "own_recipe": recipe.id,
        "sweep_id": str(sweep.id),
        "recipe_file": lambda: SimpleUploadedFile("recipe.json", json.dumps(RECIPE_FILE).encode()),
    }


def _fill(run):
    trace = dict.fromkeys(("input", "output", "message", "verifier"), TEXT) | {"messages": asking(image_url(png()))}
    outcomes = {"baseline": "failed", "evaluation": "passed"}
    events = [
        runs.completion(phase, f"{TEXT}{task}", outcome, **trace)
        for phase, outcome in outcomes.items()
        for task in "ab"
    ]
    events += [runs.completion("training", TEXT, step=1, reward=1), {"kind": TEXT}]
    ingest(run.id, [*events, {"kind": "metric", "phase": "training", "step": 1, "values": {TEXT: 0.5}}])
    append_log(run.id, f"{TEXT}\n".encode())
    store_output(run.id, "result.txt", io.BytesIO(PRIVATE.encode()))


def _evidence(caller, run_id):
    bundle = caller.get(f"/api/v1/runs/{run_id}/evidence/").getvalue()
    shared = caller.post(f"/api/v1/runs/{run_id}/share/").json()["url"]
    return {
        "bundle": bundle,
        "bundle_file": lambda: SimpleUploadedFile("bundle.zip", bundle),
        "draft_file": lambda: SimpleUploadedFile("draft.json", json.dumps(DRAFT_FILE).encode()),
        "share_key": urlsplit(shared).path.strip("/").split("/")[-1],
    }


def _own_tasks(owner):
    tasks = f"question,answer,{TEXT}\n{TEXT},{TEXT},{TEXT}\n{TEXT}2,{TEXT}2,\n".encode()
    contents = {"python": "3.12", "distributions": {TEXT: TEXT}, "environments": {TEXT: [TEXT], "other": []}}
    source = f"def {PRIVATE}(completions): ...".encode()
    files = [{"upload": str(store_upload(owner, TEXT, io.BytesIO(tasks)).id)}]
    return {
        "tasks_upload": files[0]["upload"],
        "upload_id": files[0]["upload"],
        "task_files": files,
        "tasks_file": lambda: SimpleUploadedFile("tasks.csv", tasks),
        "task_set_id": str(create_task_set(owner, {"files": files, "name": TEXT})[0].id),
        "grader_id": str(store_grader_file(owner, TEXT, io.BytesIO(source)).id),
        "package_id": str(store_package(owner, TEXT, io.BytesIO(source), origin=TEXT, **contents).id),
        "package_install": str(
            install_package(owner, {"requirements": ["a"], "name": TEXT, "spending_limit": "50"}).id
        ),
        "grader_source": b"def reward(completions): ...",
        "grader_file": lambda: SimpleUploadedFile("reward.py", source),
    }


def _eval_log():
    log = (ROOT / "tests/fixtures/eval_logs/verifiers-0.1/base/results.jsonl").read_bytes()
    return {"eval_log": log, "eval_log_file": lambda: SimpleUploadedFile("results.jsonl", log)}


def _harbor(owner):
    check = import_tasks(owner, {"source": {"git_url": TASKS_URL}, "name": TEXT, "spending_limit": "50"})
    job = zipped(trial("a", 1))
    return {"harbor_check": str(check.id), "harbor_job": job, "harbor_job_file": lambda: SimpleUploadedFile("j", job)}


def _team(owner, receiver):
    colleague = owner.team.memberships.create(user=User.objects.create_user(f"{PRIVATE}-colleague"), role=Role.MEMBER)
    webhook, _ = create_webhook(owner, receiver.url, TEXT)
    send_test(owner, webhook.id)
    endpoint = {"name": f"{PRIVATE}-api", "url": receiver.url, "model": TEXT, "secret": "long-enough"}
    invitation, key = invite(owner, Role.VIEWER, TEXT)
    return {
        "team_id": str(owner.team_id),
        "member_id": str(colleague.id),
        "invitation_id": str(invitation.id),
        "invitation_key": key,
        "webhook_id": str(webhook.id),
        "receiver": receiver.url,
        "endpoint_name": create_endpoint(owner, endpoint | {"input_price": 1, "output_price": 2}).name,
        "name": set_secret(owner, f"{PRIVATE}_KEY", "long enough")[0].name,
        "new_name": "NEW_KEY",
    }


def _keys(people):
    for member in people.values():
        member.user.set_password(PASSWORD)
        member.user.save()
    _, invitation = invite(people[OUTSIDER], Role.VIEWER)
    return {"sign_in_key": create_sign_in_key(people[OWNER]), "outsiders_invitation": invitation}


def _own(member):
    draft = create_draft(member, {"name": TEXT, "notes": TEXT, "recipe": runs.QUICKSTART, "spending_limit": "50"})
    table = setup_for(member, PlayRequest(recipe=runs.QUICKSTART))
    shown = {"status": "ready", "recipe": runs.QUICKSTART, "messages": [{"role": "user", "content": TEXT}]}
    play = Play.objects.create(member=member, worker=worker_for(table), table=table.model_dump(mode="json"), **shown)
    graded = grade_samples(read_samples([(1, {"reply": TEXT, "expected": TEXT, "outcome": "failed"})], None))
    check = GraderCheck.objects.create(member=member, results=list(graded))
    own = {"draft_id": draft, "play_id": play, "check_id": check, "token_id": create_token(member, TEXT)[0]}
    return {name: str(row.id) for name, row in own.items()}
