"""System metrics, and TensorBoard's files as the real tools write them."""

import json
import random
import shutil
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import tensorboardX
from django.utils import timezone

from heldout.capture.tensorboard import EventFiles
from heldout.protocol import SYSTEM_SOURCE, TENSORBOARD_SOURCE
from runs.actions.ingest import ingest
from runs.models import Run
from tests.client.conftest import no_console, offline, shell  # noqa: F401
from tests.pages.reading import address, text_of
from tests.runtimes.conftest import keep  # noqa: F401
from tests.support.runs import completion, external_run, queued_run, start
from tests.support.waiting import wait_until

HERE = Path(__file__).parent
WRITER = """
import pathlib, sys, time, tensorboardX
from tensorboard.summary import Writer
name = sys.argv[1]
while not pathlib.Path("start").exists(): time.sleep(0.05)
plain, with_pid = tensorboardX.SummaryWriter(name + "-x"), Writer(name)
for step, wait_for in enumerate(["go", "start"]):
    plain.add_scalar(name + "/x", step, step), with_pid.add_scalar(name + "/pid", step, step)
    while not pathlib.Path(wait_for).exists(): time.sleep(0.05), plain.flush(), with_pid.flush()
plain.close(), with_pid.close()
"""


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("The stand-in for NVML needs a C compiler.")
    folder = tmp_path_factory.mktemp("nvml")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", HERE / "nvml.c"], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def series_of(stack, run_id, *, system=False):
    rows = stack.api.rows(f"runs/{run_id}/metrics/")
    return {
        row["name"]: [(point["step"], point["value"]) for point in row["points"]]
        for row in rows
        if row["name"].startswith("system/") == system
    }


def test_the_stand_in_answers_nvidias_own_bindings(nvml):
    source = """from pynvml import *; nvmlInit(); gpu = nvmlDeviceGetHandleByIndex(0)
print(nvmlDeviceGetUUID(gpu), nvmlDeviceGetUtilizationRates(gpu).gpu, nvmlDeviceGetMemoryInfo(gpu).used >> 30)"""
    assert subprocess.check_output([sys.executable, "-c", source], env=nvml, text=True) == "GPU-0abc 87 10\n"


def test_a_worker_measures_only_the_gpus_that_the_job_was_given(keep, nvml):  # noqa: F811
    kept = keep("sleep 600", runtime="bubblewrap", worker_env=nvml, gpu_ids=[])
    (event, *_) = wait_until(lambda: kept.system_events)
    assert set(event["values"]) == {"system/cpu_cores", "system/memory_gib", "system/disk_free_gib"}
    kept = keep("while :; do :; done", worker_env=nvml, gpu_ids=["GPU-2abc", "GPU-0abc"])
    values = wait_until(lambda: kept.system_events)[0]["values"]
    assert {name: value for name, value in values.items() if "gpu" in name} == {
        "system/gpu0/memory_gib": 12,
        "system/gpu1/memory_gib": 10,
        "system/gpu1/busy_percent": 87,
        "system/gpu1/power_watts": 250.5,
        "system/gpu_idle_seconds": 0,
    }
    assert 0 < values["system/cpu_cores"] < 1.5
    assert 0 < values["system/memory_gib"] < 0.1


def test_here_reads_its_own_files_live_and_not_a_neighbours(shell, stack, nvml):  # noqa: F811
    shell.write("writer.py", WRITER)
    with tensorboardX.SummaryWriter(shell.folder / "earlier") as writer:
        writer.add_scalar("earlier", 1, 1)
    # It keeps its files open to the end, which is how they are known to be another's.
    neighbour = subprocess.Popen([sys.executable, "-c", WRITER.replace('"go"', '"never"'), "theirs"], cwd=shell.folder)
    shell.started.append(neighbour)
    command = ["run", "--here", "--", "sh", "-c", f"touch start; exec {sys.executable} writer.py ours"]
    process = shell.start(*command, env=nvml | {"CUDA_VISIBLE_DEVICES": "1"})
    run_id = shell.run_id_of(process)
    wait_until(lambda: series_of(stack, run_id) == {"ours/x": [(0, 0)], "ours/pid": [(0, 0)]})
    wait_until(lambda: list(shell.folder.glob("theirs/*")))
    wait_until(lambda: series_of(stack, run_id, system=True).get("system/gpu_idle_seconds", [(0, 0)])[-1][1] > 1)
    shell.write("go", "")
    shell.end(process)
    assert series_of(stack, run_id) == {name: [(0, 0), (1, 1)] for name in ("ours/x", "ours/pid")}
    assert stack.api.read(f"runs/{run_id}/")["events"] == {"accepted": 4, "duplicates": 0, "rejected": 0}
    assert series_of(stack, run_id, system=True)["system/gpu0/memory_gib"][0] == (None, 11)


def test_a_metric_that_is_synced_later_has_the_time_when_it_was_printed(shell, stack, no_console):  # noqa: F811
    event = json.dumps({"kind": "metric", "step": 1, "values": {"loss": 2}})
    shell.heldout("run", "--here", "--", "echo", f"heldout.event {event}", env=no_console)
    ended = time.time()
    (run,) = shell.json("sync")
    (series,) = stack.api.rows(f"runs/{run['id']}/metrics/", name="loss")
    assert series["points"][0]["wall_time"] <= ended


def test_a_worker_charts_what_transformers_torch_and_tensorboardx_write(stack):
    run = stack.api.wait(stack.api.launch(command=[sys.executable, str(HERE / "trainer_job.py")], outputs=["*.json"]))
    assert (run["status"], run["events"]["rejected"]) == ("succeeded", 0)
    series = series_of(stack, run["id"])
    losses = stack.api.read(f"runs/{run['id']}/outputs/losses.json")
    assert series["train/loss"] == [(step, pytest.approx(loss)) for step, loss in enumerate(losses, 1)]
    assert series["critic/score"] == series["tensor"] == [(0, 0), (1, 0.25), (2, 0.5)]
    assert series["double"] == [(0, 0), (1, 0.1), (2, 0.2)]
    assert sorted(points[-1] for name, points in series.items() if name.startswith("pair")) == [(2, -2), (2, 2)]
    assert (series["größe"], series["from_x"]) == ([(7, "NaN")], [(2**40, 1.5)])
    assert not {"weights", "long/text_summary"} & set(series)
    assert series["train/num_input_tokens_seen"][0] == (1, 24)
    assert "TensorBoard" not in stack.api.log(run)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with tensorboardX.SummaryWriter(folder := tmp_path_factory.mktemp("written")) as writer:
        for step in range(30):
            writer.add_scalar("loss", step / 2, step)
    return next(folder.iterdir()).read_bytes()


def reader(path, steps):
    def emit(lines):
        steps.extend(json.loads(line)["step"] for line in lines)

    files = EventFiles(path.with_name("places.json"), emit, lambda path: path.open("rb"))
    files.add(path)
    return files


def test_a_file_that_is_torn_anywhere_gives_each_point_once_even_to_a_new_reader(written, tmp_path):
    path, steps = tmp_path / "events", []
    for end in range(len(written) + 1):
        path.write_bytes(written[:end])
        reader(path, steps).read()
    assert reader(path, steps).finish() == []
    assert steps == list(range(30))


def test_damage_gives_no_false_point_and_is_named(written, tmp_path):
    chance = random.Random(0)
    for number in range(100):
        (path := tmp_path / str(number) / "events").parent.mkdir()
        damaged, at, steps = bytearray(written), chance.randrange(len(written)), []
        damaged[at] ^= chance.randrange(1, 256)
        path.write_bytes(damaged if number % 2 else written[: -1 - number % 20])
        assert "cut short or damaged" in reader(path, steps).finish()[0]
        assert steps == sorted(set(steps) & set(range(30)))
        assert number % 2 or len(steps) == 29


def test_a_worker_reads_no_file_through_a_link_and_notes_a_torn_one(keep, written, tmp_path):  # noqa: F811
    (outside := tmp_path / "events.out.tfevents.1.outside").write_bytes(written)
    kept = keep(f"ln -s {outside} .; ln -s {tmp_path} up; head -c -3 {outside} >events.out.tfevents.2.torn")
    kept.wait()
    assert [each["step"] for each in kept.events] == list(range(29))
    assert "events.out.tfevents.2.torn is cut short" in kept.log


def measured(**values):
    named = {f"system/{name}": value for name, value in values.items()}
    return {"kind": "metric", "source": SYSTEM_SOURCE, "wall_time": time.time(), "values": named}


def test_system_metrics_hide_no_silence_and_an_idle_gpu_is_flagged(api, web, owner):
    run = start(queued_run(owner))
    Run.objects.update(started_at=timezone.now() - timedelta(hours=1))

    def flags_after(event):
        ingest(run.id, [event])
        found = api(owner).get(f"/api/v1/runs/{run.id}/").json()
        assert found["events"]["accepted"] == 0
        return {flag["code"]: flag["message"] for flag in found["flags"]}

    assert list(flags_after(measured(gpu_idle_seconds=290, cpu_cores="NaN"))) == ["silent"]
    flags_after(measured(**{"rank1/gpu_idle_seconds": 420}))
    idle = flags_after(measured(gpu_idle_seconds=0))["idle_gpu"]
    assert idle.startswith("One of its GPUs has been idle for 7 min, and the run costs $3.6")
    assert "idle gpu" in text_of(web(owner).get("/runs/")).lower()
    assert list(flags_after(measured(**{"rank1/gpu_idle_seconds": 0}))) == ["silent"]
    page = text_of(web(owner).get(address("run-metrics", run)))
    assert "No metrics yet" in page and "system/cpu_cores" in page


def test_a_late_tensorboard_file_is_not_taken_for_more_training(owner):
    run = external_run(owner)
    late = {"kind": "metric", "source": TENSORBOARD_SOURCE, "step": 1, "values": {"train/loss": 1}}
    ingest(run.id, [completion("evaluation", "a"), late, completion("evaluation", "a", "failed", attempt=2)])
    assert run.phase_tallies.get().pass_rate == 0.5
