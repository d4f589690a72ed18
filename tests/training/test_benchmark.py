"""The training benchmark is built from the job's parts, and must keep up with them."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.training import arm
from benchmarks.training.work import ROWS, waiting
from tests.support.commands import ROOT


@pytest.fixture
def measure(tiny_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(arm, "faster_format", lambda hardware: hardware.dtype)

    def measure(work, stock_rows, **trainer):
        work = replace(work, batch=work.batch and (1, 2), prompt=work.prompt | {"max_new_tokens": 4})
        figures = arm.measure(work.request("135m", 1, 0, **trainer), stock_rows)
        assert min(figures["seconds"], figures["peak_bytes"]) > 0
        return figures

    return measure


@pytest.mark.parametrize(("row", "stock_rows"), [("short", 32), ("documents", None), ("multi-turn", 1)])
def test_an_arm_trains_and_gives_its_figures(measure, row, stock_rows):
    assert measure(ROWS[row], stock_rows)["tokens"] >= 2


def test_episodes_that_wait_take_all_their_turns(measure):
    assert measure(waiting(0.01), None, max_staleness=1)["tokens"] >= 2 * 3


@pytest.mark.parametrize("arguments", [["benchmarks/overhead.py"], ["-m", "benchmarks.training"]])
def test_a_benchmark_starts_from_its_command(arguments):
    subprocess.run([sys.executable, *arguments, "--help"], cwd=ROOT, check=True, capture_output=True)
