"""Runs the job's real entry point in this process, which saves importing torch for each test."""

import logging
from dataclasses import dataclass
from pathlib import Path

import pytest

from recipes.compile import JobRequest, QualificationReport, Settings
from runs.protocol.manifest import JobManifest, ResultRow, ResultsDigest
from runs.protocol.parsing import parse_event
from tests.training.tiny import tiny_recipe
from training import job


@dataclass
class Finished:
    folder: Path
    status: int

    @property
    def outputs(self):
        return self.folder / "outputs"

    @property
    def manifest(self):
        return JobManifest.model_validate_json((self.outputs / "manifest.json").read_bytes())

    @property
    def files(self):
        return {str(path.relative_to(self.outputs)) for path in self.outputs.rglob("*") if path.is_file()}

    def events(self, kind, phase):
        events = [parse_event(line) for line in (self.folder / "events").read_bytes().splitlines()]
        return [event for event in events if event.kind == kind and event.phase == phase]

    def attempts(self, phase):
        return self.events("task_completed", phase)

    def assert_manifest_matches_events(self):
        for phase, record in self.manifest.phases.items():
            digest = ResultsDigest()
            for event in self.attempts(phase):
                digest.add(ResultRow.model_validate(event.model_dump()))
            assert (digest.attempts, digest.hexdigest()) == (record.attempts, record.results_digest)

    def checks(self):
        return {
            check.name: "failed" if check.blocks else "passed" if check.passed else "warning"
            for check in self.report.checks
        }

    @property
    def report(self):
        return QualificationReport.model_validate_json((self.outputs / "qualification.json").read_bytes())


def request_for(recipe=None, mode="train_and_compare", qualification=False, **settings):
    """Rewards are random unless told otherwise, because a model with random weights is almost never right."""
    recipe = recipe or tiny_recipe(checkpoint_steps=2, prompts_per_step=2)
    settings = Settings(**{"tasks": 5, "steps": 7, "random_rewards": True} | settings)
    return JobRequest(recipe=recipe, mode=mode, settings=settings, qualification=qualification)


def run(folder, request, resume=None, inputs=None):
    (folder / "outputs").mkdir(parents=True)
    (folder / "spec").write_text(request.model_dump_json())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / "outputs")
        # `main` sets the job's log and the garbage collector up, for a process that then ends.
        patch.setattr("gc.freeze", lambda: None)
        patch.setattr(job, "logger", logging.Logger("job"))
        patch.setenv("HELDOUT_RUN_ID", folder.name)
        for name in ("spec", "events", "failure"):
            patch.setenv(f"HELDOUT_{name.upper()}", str(folder / name))
        if inputs:
            patch.setenv("HELDOUT_INPUTS", str(inputs))
        if resume:
            patch.setenv("HELDOUT_RESUME", str(resume))
        return Finished(folder, job.main())
