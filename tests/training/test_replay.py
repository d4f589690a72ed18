from environments.graders.spec import GraderSpec
from tests.training.jobs import request_for, run
from tests.training.tiny import tiny_recipe


def test_a_job_replays_every_phase_and_a_resumed_one_takes_the_baselines_replay_over(tiny_hub, tmp_path):
    recipe = tiny_recipe(prompts_per_step=2).model_copy(update={"grader": GraderSpec(kind="environment")})
    first = run(tmp_path / "first", request_for(recipe, steps=2))
    resumed = run(tmp_path / "resumed", request_for(recipe, steps=2), resume=first.outputs)
    assert resumed.manifest.provenance["baseline_from"] == "first"
    for job, counts in ((first, [5, 16, 5]), (resumed, [5, 0, 5])):
        job.assert_manifest_matches_events()
        records = job.manifest.phases.values()
        assert [record.replay.replayed for record in records] == counts
        assert all(record.replay.results_digest == record.results_digest for record in records)
