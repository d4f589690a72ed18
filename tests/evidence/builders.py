"""Runs with evidence. The managed job here is a script, so that it can be wrong in chosen ways."""

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from environments.episodes import QuestionEpisode, Reply, Task
from environments.graders import GRADERS
from recipes.actions.launch import launch
from recipes.models import ManagedRun, Qualification
from runs.actions.ingest import ingest
from runs.actions.outputs import store_output
from runs.actions.storage import append_log
from runs.evidence.bundle.attestation import read_attestation, sign
from runs.evidence.bundle.layout import digest_blocks, tag_files
from runs.protocol.manifest import GRADING_RULES, ResultRow, ResultsDigest
from runs.protocol.text import digest_of
from tests.support.runs import QUICKSTART, completion, external_run, finish, make_worker, mark_qualified, start

BUNDLE = Path(__file__).parents[1] / "fixtures" / "bundle-v1.zip"
PUBLIC_KEY = BUNDLE.with_suffix(".pub")
ADAPTER = "adapter/adapter_model.safetensors"


def paired(both_passed=0, fixed=0, regressed=0, both_failed=0, missing=0):
    """Baseline and evaluation events with these cells. A missing pair failed before, and is an error after."""
    outcomes = [
        *[("passed", "passed")] * both_passed,
        *[("failed", "passed")] * fixed,
        *[("passed", "failed")] * regressed,
        *[("failed", "failed")] * both_failed,
        *[("failed", "error")] * missing,
    ]
    return [
        completion(phase, f"test-{index}", outcome)
        for index, pair in enumerate(outcomes)
        for phase, outcome in zip(("baseline", "evaluation"), pair, strict=True)
    ]


def reported_run(member, events, status="succeeded", outputs=None, log=b"", **body):
    run = external_run(member, **body)
    assert ingest(run.id, events).rejected == []
    append_log(run.id, log)
    for path, content in (outputs or {}).items():
        store_output(run.id, path, io.BytesIO(content))
    return finish(run, status)


def sum_task(index):
    return Task(f"What is {index} + {index % 7}?", str(index + index % 7))


def untrained(index, task):
    """Right for a fifth of the tasks, cut off or silent for another fifth, and wrong for the rest."""
    if index % 5 == 1:
        return Reply("Let me think about", truncated=index % 2 == 0)
    return Reply(task.expected if index % 5 == 0 else "-1")


def trained(index, task):
    return Reply("-2" if index % 10 in (0, 9) else f"It is {task.expected}")


def answered(phase, task, reply, traces=True, **fields):
    judged = QuestionEpisode(task, GRADERS["last_number"]).step(reply)
    grading = {"task": task.prompt, "expected": task.expected, "answer": judged.answer, "reason": judged.reason}
    grading |= {"truncated": reply.truncated, "reply_sha256": hashlib.sha256(reply.text.encode()).hexdigest()}
    trace = {"input": task.prompt, "output": reply.text} if traces else {}
    return completion(phase, task.id, judged.outcome, reward=judged.reward, grading=grading, **trace, **fields)


@dataclass
class ScriptedJob:
    """Change `events`, `manifest` or `outputs`, then `deliver`."""

    run: object
    after: object = trained
    events: list = field(default_factory=list)

    def __post_init__(self):
        job = self.run.managed.job
        settings, self.outputs = job.settings, {}
        tasks = [sum_task(index) for index in range(settings.tasks)]
        conditions = {"prompt": job.tuned_recipe.prompt.model_dump(), "decoding": {"temperature": 0}, "grader": {}}
        scored = {"task_ids": [task.id for task in tasks], "conditions": conditions}
        self.manifest = {
            "recipe": job.recipe.model_dump(mode="json"),
            "recipe_digest": digest_of(job.recipe.model_dump(mode="json")),
            "mode": job.mode,
            "grading_rules": GRADING_RULES,
            "settings": settings.model_dump(),
            "held_out": scored["task_ids"],
            "phases": {"baseline": scored},
            "provenance": {"hardware": "A script"},
        }
        self.events = [answered("baseline", task, untrained(n, task), settings.traces) for n, task in enumerate(tasks)]
        if job.trains:
            self._train(settings)
            self.events += [
                answered("evaluation", task, self.after(n, task), settings.traces, step=settings.steps)
                for n, task in enumerate(tasks)
            ]
            self.manifest["phases"]["evaluation"] = scored | {"adapter_sha256": self.manifest["adapter"]["sha256"]}
        self.manifest = json.loads(json.dumps(self.manifest))
        self.record_digests()

    def _train(self, settings):
        for step in range(1, settings.steps + 1):
            task = sum_task(10_000 + step)
            replies = [Reply(task.expected if n < 8 * step / settings.steps else "0") for n in range(8)]
            self.events += [
                answered("training", task, reply, settings.traces, step=step, attempt=n)
                for n, reply in enumerate(replies, 1)
            ]
            self.events.append(
                {"kind": "metric", "phase": "training", "step": step, "values": {"loss": 1 / (step + settings.seed)}}
            )
        trained_on = sorted({event["task_id"] for event in self.of("training")})
        self.outputs[ADAPTER] = f"weights of seed {settings.seed}".encode()
        self.manifest["adapter"] = {"path": ADAPTER, "sha256": hashlib.sha256(self.outputs[ADAPTER]).hexdigest()}
        stage = {"kind": "grpo", "run_id": str(self.run.id), "first_step": 1, "last_step": settings.steps}
        self.manifest["stages"] = [stage | {"task_ids": trained_on}]
        self.manifest["phases"]["training"] = {}

    def of(self, phase):
        return [event for event in self.events if event["kind"] == "task_completed" and event["phase"] == phase]

    def record_digests(self):
        """As a job would that believes in its events as they now are."""
        for phase, record in self.manifest["phases"].items():
            digest = ResultsDigest()
            for event in self.of(phase):
                digest.add(ResultRow.model_validate(event))
            record |= {"attempts": digest.attempts, "results_digest": digest.hexdigest()}

    def deliver(self, status="succeeded"):
        start(self.run)
        assert ingest(self.run.id, self.events).rejected == []
        append_log(self.run.id, b"Training.\n")
        manifest = {"manifest.json": json.dumps(self.manifest).encode()} if self.manifest else {}
        for path, content in (manifest | self.outputs).items():
            store_output(self.run.id, path, io.BytesIO(content))
        return finish(self.run, status)


def make_available(member):
    if not Qualification.objects.exists():
        make_worker()
        mark_qualified(member)


def managed_launch(member, tasks=40, steps=6, traces=True, seed=0, **body):
    make_available(member)
    settings = {"tasks": tasks, "steps": steps, "traces": traces, "seed": seed}
    return launch(member, {"recipe": QUICKSTART, "spending_limit": "10.00", "settings": settings} | body)


def managed_run(member, after=trained, **launch_body):
    return ScriptedJob(managed_launch(member, **launch_body), after).deliver()


def launch_with_controls(member):
    """The jobs of three seeds, which gain 60, 80 and 40 points, and of a random-reward arm, which gains nothing."""

    def passing(share):
        return lambda index, task: Reply(task.expected if index < 40 * share else "-2")

    group = managed_launch(member, controls={"seeds": 3, "random_rewards": True}).managed.group
    arms = ManagedRun.objects.filter(group=group).order_by("run__created_at")
    return [
        ScriptedJob(arm.run, after)
        for arm, after in zip(arms, (trained, passing(1), passing(0.6), untrained), strict=True)
    ]


def comparison(client, run):
    response = client.get(f"/api/v1/runs/{run.id}/comparison/")
    assert response.status_code == 200, response.content
    return response.json()


def exported(client, run, query=""):
    response = client.get(f"/api/v1/runs/{run.id}/evidence/{query}")
    assert response.status_code == 200, response.content
    return response.getvalue()


def imported(client, bundle):
    return client.post("/api/v1/imports/", bundle, content_type="application/zip")


def files_of(bundle):
    """By path from the bag's folder."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(files, prefix="bag/", compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression, compresslevel=1) as archive:
        for path, content in files.items():
            archive.writestr(prefix + path, content)
    return buffer.getvalue()


def resigned(files):
    """The zip that another console, with its own key, would make of this payload."""
    payload = {path: content for path, content in files.items() if path.startswith("data/")}
    digests = {path: digest_blocks([content]) for path, content in payload.items()}
    attestation = sign(read_attestation(files["attestation.json"]).subjects | digests, Ed25519PrivateKey.generate())
    return zipped(payload | tag_files(digests, attestation, json.loads(files["omitted.json"])))
