"""Two CPU processes against one. tests/acceptance/training has the real model, stops and deaths."""

import os
from contextlib import closing
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
from peft import get_peft_model

from recipes.definition import WarmStart
from tests.building.own import SMALL, save_tiny_model, saved, task_set_of
from tests.building.test_jobs import GRADER, work
from tests.support.runs import make_worker, mark_qualified
from tests.training.jobs import Finished, request_for
from tests.training.test_update import MIXED, NO_CONTRAST, assert_same_training, ours, trained
from tests.training.tiny import CPU, END, randomise_adapter, tiny_policy, tiny_recipe
from training import packing, phases
from training.adapters import lora_config
from training.policy import load_policy
from training.ranks import group, processes
from training.ranks.leader import Ranks
from training.ranks.processes import start_followers
from training.rollouts import Row
from training.samplers.base import Decoding
from training.trainer import RolloutTrainer
from training.warm_start import RowTrainer, sft_config
from training.workspace import JobFailure, SamplerFailure

SAMPLER = partial(phases._sampler, request_for(), None)
ONE_USEFUL_ROW = ([5, 6], [([7, END], 1), ([], 0), ([], 0), ([], 0)])


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


class TestSharing:
    @pytest.fixture(scope="class")
    @classmethod
    def ranks(cls, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setenv("HELDOUT_THREADS", "2")
            with start_followers(2, tmp_path_factory.mktemp("ranks")) as followers, closing(Ranks(followers)) as ranks:
                yield ranks

    @pytest.fixture
    def policies(self, ranks, tmp_path):
        """The leader's, and one for a process that works alone."""

        def load(kind="llama"):
            policy = tiny_policy(kind)
            policy.model.save_pretrained(tmp_path / kind)
            policy.tokenizer.save_pretrained(tmp_path / kind)
            return ranks.open(tmp_path / kind, CPU, SAMPLER, tmp_path), load_policy(tmp_path / kind, CPU)

        return load

    @pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("llama", {"kl_coefficient": 0.1}), ("lfm2", {})])
    def test_the_update_equals_that_of_one_process(self, kind, settings, ranks, policies, tmp_path, monkeypatch):
        # The leader takes many passes, and the follower one. Then neither has work, and then only the follower.
        monkeypatch.setattr(packing, "MICRO_BATCH_TOKENS", 12)
        steps = [MIXED, [NO_CONTRAST] * 4, [ONE_USEFUL_ROW, *[NO_CONTRAST] * 3], MIXED[::-1]]
        (leader, alone), recipe = policies(kind), tiny_recipe(**settings)
        expected = trained(ours(alone, recipe, steps, tmp_path))
        own_rows, add = [], RolloutTrainer.add_gradient
        monkeypatch.setattr(RolloutTrainer, "add_gradient", lambda *args: own_rows.append(len(args[1])) or add(*args))
        actual = trained(ours(leader, recipe, steps, tmp_path, ranks=ranks))
        assert_same_training(actual, expected)
        torch.testing.assert_close(actual.weights, expected.weights, atol=1e-5, rtol=0)
        assert actual.logs[0]["logprob_gap"] == pytest.approx(expected.logs[0]["logprob_gap"])
        assert own_rows == ([5, 0, 0, 5] if (kind, settings) == ("llama", {}) else [7, 8, 6, 7])

    @pytest.mark.parametrize("kind", ["llama", "lfm2"])
    def test_a_warm_starts_update_equals_that_of_one_process(self, kind, ranks, policies, tmp_path):
        rows = [Row([9, 4], [5, 1], [1, 1]), Row([4, 5], [10, 1, 11, 1], [1, 1, 0, 1]), Row([4, 5, 6], [1], [1])]
        plan = WarmStart(epochs=2, batch_size=2)
        actual, expected = (
            trained(RowTrainer(policy, tiny_recipe(), rows, sft_config(policy, tiny_recipe(), plan, 0, tmp_path), each))
            for policy, each in zip(policies(kind), (ranks, None), strict=True)
        )
        assert_same_training(actual, expected)

    def test_each_process_samples_its_share_with_the_adapter_and_a_seed_of_its_own(self, ranks, policies, tmp_path):
        leader, alone = policies()
        reference = SAMPLER(tmp_path, alone)
        prompts, greedy = [[5, 6], [7], [8, 9, 10], [11, 4], [12]], Decoding(6, 0, frozenset({END}))
        before = ranks.sample(prompts, greedy)
        for sampler, policy in ((ranks, leader), (reference, alone)):
            sampler.use_adapter(randomise_adapter(get_peft_model(policy.model, lora_config(tiny_recipe())), size=0.2))
        for got, wanted, base in zip(
            *(each.sample(prompts, greedy) for each in (ranks, reference)), before, strict=True
        ):
            assert (got.token_ids, got.logprobs) == (wanted.token_ids, pytest.approx(wanted.logprobs, abs=1e-4))
            assert got.logprobs != base.logprobs
        assert len(ranks.sample(prompts[:1], greedy)) == 1

        def draw(seed):
            torch.manual_seed(seed)
            return [each.token_ids for each in ranks.sample([[5, 6]] * 16, Decoding(6, 1, frozenset({END})))]

        first = draw(0)
        assert first[:8] != first[8:] != draw(1)[8:]
        assert draw(0) == first

    @pytest.mark.usefixtures("ranks")
    def test_the_processes_listen_only_on_the_loopback(self):
        [follower] = [each for each in psutil.Process().children() if "training.ranks" in each.cmdline()]
        assert {connection.laddr.ip for connection in follower.net_connections()} == {"127.0.0.1"}


def test_a_job_of_two_processes_reports_each_attempt_once_and_is_verified(api, member, tmp_path):
    make_worker(folders=["tiny"])
    task_set_of(member)
    client, others = api(member), set(psutil.Process().children())
    recipe = saved(client, model={"folder": "tiny"}, grader=GRADER, runtime={"gpus": 2}, **SMALL)["id"]
    mark_qualified(member, recipe)
    assert client.post("/api/v1/runs/", {"recipe": recipe, "spending_limit": "1.00"}).status_code == 201
    [run] = work(tmp_path, save_tiny_model(tmp_path / "tiny"))
    shown = client.get(f"/api/v1/runs/{run.id}/").json()
    assert [shown["phases"][phase]["attempts"] for phase in ("baseline", "training", "evaluation")] == [6, 16, 6]
    assert (shown["events"]["duplicates"], shown["events"]["rejected"]) == (0, 0)
    assert client.get(f"/api/v1/runs/{run.id}/comparison/").json()["trust"] == "verified"
    done = Finished(tmp_path / str(run.id), 0)
    assert done.manifest.provenance["hardware"]["processes"] == 2
    assert set(psutil.Process().children()) <= others


def test_each_process_is_shown_one_gpu_and_one_that_dies_early_is_named(tmp_path, monkeypatch):
    note = 'echo $CUDA_VISIBLE_DEVICES $HELDOUT_THREADS >"$0/$1/seen"; touch "$0/$1/ready"'
    die = '[ $1 = 1 ] && exec sleep 600; until [ -e "$0/1/ready" ]; do sleep 0.1; done; kill -9 $$'
    monkeypatch.setattr(processes, "COMMAND", ["sh", "-c", f"{note}; {die}"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c")
    monkeypatch.setenv("HELDOUT_THREADS", "7")
    with pytest.raises(JobFailure, match="uses 4 GPUs, and the run was given 3"), start_followers(4, tmp_path):
        pass
    with start_followers(3, tmp_path) as followers:
        followers.processes[2].wait()
        with pytest.raises(SamplerFailure, match="Process 3 of 3 was killed by signal 9"):
            Ranks(followers)
    assert [(followers.folder / rank / "seen").read_text() for rank in "12"] == ["GPU-b 2\n", "GPU-c 2\n"]
    assert (os.environ["CUDA_VISIBLE_DEVICES"], followers.processes[1].returncode) == ("GPU-a", -9)


def test_one_that_dies_while_they_meet_is_named(tmp_path, monkeypatch):
    die = 'touch "$0/$1/ready"; until [ -e "$0/rendezvous" ]; do sleep 0.05; done; kill -9 $$'
    monkeypatch.setattr(processes, "COMMAND", ["sh", "-c", die])
    monkeypatch.setattr(group, "JOIN_TIMEOUT", timedelta(seconds=0.5))
    # Torch names groups by this count, and a group that never formed would leave it raised for the next test.
    monkeypatch.setattr("torch.distributed.distributed_c10d._group_count", 0)
    monkeypatch.setenv("HELDOUT_THREADS", "2")
    with start_followers(2, tmp_path) as followers, pytest.raises(SamplerFailure, match="2 of 2 was killed"):
        Ranks(followers)
