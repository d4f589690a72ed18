"""Logs that Inspect, verifiers and lm-eval wrote, held to each tool's own figures."""

import io
import json
import random

import pytest
from playwright.sync_api import expect

from environments.eval_logs.inspect_ai import zipfile
from environments.eval_logs.logs import Logs
from environments.eval_logs.samples import NotALog
from runs.models import Run
from runs.protocol.events import TaskCompleted
from runs.protocol.text import storable
from runs.protocol.vocabulary import Phase
from teams.actions.secrets import set_secret
from tests.evidence.builders import zipped
from tests.support.browser import assert_accessible, screenshot
from tests.support.commands import ROOT

LOGS = ROOT / "tests/fixtures/eval_logs"


def files(name, prefix=""):
    paths = [LOGS / name] if (LOGS / name).is_file() else (LOGS / name).iterdir()
    return {prefix + path.name: path.read_bytes() for path in paths}


def content(pattern):
    return next(LOGS.glob(pattern)).read_bytes()


def members(name):
    with zipfile.ZipFile(LOGS / name) as archive:
        return {member: json.loads(archive.read(member)) for member in archive.namelist()}


def as_eval(parts):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, json.dumps(part))
    return out.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def rows_of(pattern):
    return [json.loads(line) for line in content(pattern).splitlines()]


class Console:
    def __init__(self, client):
        self.client = client

    def send(self, body, query=""):
        data = body if isinstance(body, bytes) else zipped(body, "")
        return self.client.post(f"/api/v1/eval-logs/?{query}", data, content_type="application/octet-stream")

    def run(self, body, query=""):
        answer = self.send(body, query)
        assert answer.status_code == 201, answer.content
        assert answer.json()["events"]["rejected"] == answer.json()["events"]["duplicates"] == 0
        return answer.json()

    def refusal(self, body, query=""):
        runs, answer = Run.objects.count(), self.send(body, query)
        assert (answer.status_code, Run.objects.count()) == (400, runs), answer.content
        return answer.json()["detail"]

    def get(self, run, route):
        return self.client.get(f"/api/v1/runs/{run['id']}/{route}").json()

    def compare(self, first, second):
        return self.get(first, f"compare/?with={second['id']}")["comparison"]


@pytest.fixture
def console(api, member):
    return Console(api(member))


def own_figure(name, score):
    if name.startswith("inspect"):
        log = members(name)["header.json"] if name.endswith(".eval") else json.loads(content(name))
        [found] = [each for each in log["results"]["scores"] if each["name"] == (score or "match").rpartition(".")[2]]
        return next(iter(found["metrics"].values()))["value"]
    if name.startswith("lm-eval"):
        [results] = json.loads(content(f"{name}/results_*"))["results"].values()
        return next(value for key, value in results.items() if score in key.split(",") and "stderr" not in key)
    if name.startswith("verifiers-0.1"):
        about = json.loads(content(f"{name}/metadata.json"))
        # This version's mean counts an error as 0.
        return (about["avg_metrics"][score] if score else about["avg_reward"]) / (1 - about["avg_error"])
    # It saves no summary. These are from the rewards that it logged.
    return {"verifiers/base": 5 / 12, "verifiers/flaky": 8 / 10}[name]


@pytest.mark.parametrize(
    ("name", "score", "attempts", "errors"),
    [
        ("inspect/base.eval", "", 12, 0),
        ("inspect/flaky.json", "match", 6, 1),
        ("inspect/flaky.json", "judge", 6, 2),
        ("inspect/flaky.json", "style.marked", 6, 1),
        ("verifiers/base", "", 12, 0),
        ("verifiers/flaky", "", 12, 2),
        ("verifiers-0.1/base", "", 12, 0),
        ("verifiers-0.1/base", "marked", 12, 0),
        ("verifiers-0.1/flaky", "", 12, 2),
        ("lm-eval/base", "strict-match", 6, 0),
        ("lm-eval/base", "flexible-extract", 6, 0),
        ("lm-eval/choices", "acc", 6, 0),
        ("lm-eval/choices", "acc_norm", 6, 0),
    ],
)
def test_the_pass_rate_is_the_tools_own(console, name, score, attempts, errors):
    run = console.run(files(name), score and f"score={score}")
    tally, rows = run["phases"]["baseline"], console.get(run, "attempts/")["results"]
    assert tally["pass_rate"] == pytest.approx(own_figure(name, score))
    assert (tally["attempts"], tally["errors"], len({row["task_id"] for row in rows})) == (attempts, errors, 6)
    assert all(row["reward"] is None and row["message"] for row in rows if row["outcome"] == "error")
    assert all(row["has_trace"] for row in rows) and run["model_label"] and "gsm8k" in run["environment_label"]
    assert len(console.get(run, "attempts/?q=16 eggs per day")["results"]) == attempts / 6


@pytest.mark.parametrize(
    ("base", "other", "query", "pairs", "difference"),
    [
        ("inspect/base.eval", "inspect/trained.eval", "", 6, 5 / 12),
        ("verifiers/base", "verifiers/flaky", "", 5, 0.3),
        ("verifiers-0.1/base", "verifiers-0.1/flaky", "", 5, 0.3),
        ("lm-eval/base", "lm-eval/trained", "score=strict-match", 6, 1 / 3),
    ],
)
def test_two_models_pair_as_two_runs_and_as_one(console, base, other, query, pairs, difference):
    apart = console.compare(console.run(files(base), query), console.run(files(other), query))
    together = console.get(console.run(files(base, "baseline/") | files(other, "evaluation/"), query), "comparison/")
    for found in (apart, together):
        assert (found["pairs"], found["trust"]) == (pairs, "self_reported")
        assert found["difference"] == pytest.approx(difference)
    assert "Import each model by itself" in console.refusal(files(base, "a/") | files(other, "b/"), query)
    assert "has the same tasks as" in console.refusal(files(base, "a/") | files(base, "b/"), query)


def test_tasks_pair_by_content_when_rows_are_shuffled_and_not_when_edited(console):
    parts = members("inspect/base.eval")
    for sample in (part for name, part in parts.items() if name.startswith("samples/")):
        sample["id"] = 7 - sample["id"]
        sample["target"] += "0" * (sample["id"] == 1)
    found = console.compare(console.run(content("inspect/base.eval")), console.run(as_eval(parts)))
    assert (found["pairs"], found["difference"]) == (5, 0)

    rows = rows_of("verifiers/base/traces.jsonl")
    for row in rows:
        row["task"]["data"]["idx"] += 1
        row["task"]["data"]["artifact_max_bytes"] *= 1.0
        row["task"] |= dict.fromkeys(("key", "hash"), f"moved {row['task']['hash']}")
    found = console.compare(console.run(files("verifiers/base")), console.run(as_lines(rows[::-1])))
    assert (found["pairs"], found["difference"]) == (6, 0)


def test_rows_with_one_content_stay_apart(console):
    rows = [row | {"doc": "same"} for row in rows_of("lm-eval/choices/samples_*")]
    attempts = console.get(console.run(as_lines(rows), "score=acc"), "attempts/")["results"]
    assert len({each["task_id"] for each in attempts}) == 6


def test_an_ambiguous_score_is_a_question_and_different_scores_are_never_compared(console):
    asked = 'Which one counts: "exact_match,strict-match" or "exact_match,flexible-extract"?'
    for query in ("", "score=exact_match", "score=strict"):
        assert asked in console.refusal(files("lm-eval/base"), query)
    assert '"match", "judge", "style.marked" or "style.quality"' in console.refusal(files("inspect/flaky.json"))
    strict, loose = (
        console.run(files("lm-eval/base"), f"score={each}") for each in ("strict-match", "flexible-extract")
    )
    assert console.compare(strict, loose)["reason"] == "different_settings"
    sides = files("inspect/base.eval", "baseline/") | files("inspect/flaky.json", "evaluation/")
    assert "base.eval has no score named judge" in console.refusal(sides, "score=judge")


def test_several_tasks_are_environments_each_with_its_score(console):
    samples = files("lm-eval/base") | {name: each for name, each in files("lm-eval/choices").items() if "samp" in name}
    assert '"acc" or "acc_norm"' in console.refusal(samples, "score=strict-match")
    run = console.run(samples, "score=strict-match&score=acc")
    assert {each["environment"] for each in console.get(run, "attempts/")["results"]} == {"gsm8k_local", "gsm8k_choice"}


def test_partial_credit_gets_no_threshold_and_a_transcript_keeps_its_tools_but_no_secret(console, owner):
    set_secret(owner, "KEY", "Nine eggs are left")
    run = console.run(content("inspect/flaky.json"), "score=style.quality")
    tally = run["phases"]["baseline"]
    assert (tally["pass_rate"], tally["mean_reward"]) == (None, own_figure("inspect/flaky.json", "style.quality"))
    attempt = console.get(run, "attempts/1/")
    _, call, result, _ = attempt["trace"]["messages"]
    assert call["tool_calls"][0]["function"] == {"name": "multiply", "arguments": {"a": 9, "b": 2}}
    assert (result["content"], attempt["usage"]["completion_tokens"]) == ("18", 60)
    assert call["reasoning_content"] and "Nine eggs" not in call["reasoning_content"]


def test_the_samples_that_an_interrupted_log_lacks_are_errors(console):
    lost = ("header.json", "samples/6_", "samples/1_epoch_2")
    parts = {name: part for name, part in members("inspect/base.eval").items() if not name.startswith(lost)}
    tally = console.run(as_eval(parts))["phases"]["baseline"]
    assert (tally["attempts"], tally["errors"]) == (12, 3)


def test_a_file_as_people_save_it_gives_the_same_result_or_its_cause(console):
    lines = content("verifiers-0.1/base/results.jsonl")
    windows = b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n\r\n")
    assert console.run(windows)["phases"] == console.run(lines)["phases"]
    assert console.send(lines).status_code == 200
    assert "Line 12 is not JSON, or is cut short" in console.refusal(lines[:-50])
    assert "a.eval: It is not an Inspect log" in console.refusal({"a.eval": content("inspect/base.eval")[:9000]})
    assert "--log_samples" in console.refusal(content("lm-eval/base/results_*"))
    assert "repeats document 0" in console.refusal(content("lm-eval/base/samples_*") * 2)
    assert "No results were found" in console.refusal(b"")


@pytest.mark.parametrize(
    "pattern", ["verifiers/flaky/traces.jsonl", "verifiers-0.1/flaky/results.jsonl", "lm-eval/base/samples_*", None]
)
def test_no_wrong_value_crashes_an_import_or_loses_an_attempt(pattern, tmp_path):

    chance, imported = random.Random(0), 0
    log = json.loads(content("inspect/flaky.json"))
    log["samples"] = [{**each, "events": []} for each in log["samples"][:2]]
    clean = json.dumps(rows_of(pattern)[:2] if pattern else [log])
    (root := tmp_path / "logs").mkdir()
    for _ in range(300):
        rows = json.loads(clean)
        holder, key = rows, 0
        while isinstance(inner := holder[key], dict | list) and inner and (holder is rows or chance.random() < 0.8):
            holder, key = inner, chance.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        holder[key] = chance.choice([None, "", "\0\ud800", -1, 10**400, float("nan"), [], [[]], {}, {"a": {}}, True])
        (root / "log.jsonl").write_bytes(as_lines(rows))
        try:
            events = list(Logs(root, tmp_path / "spool", Phase.BASELINE, [] if pattern else ["match"]).events())
        except NotALog:
            continue
        imported += all(TaskCompleted.model_validate(storable(event)) for event in events)
    assert imported > 100


@pytest.mark.parametrize("dark", [False, True])
def test_the_page_asks_which_score_and_keeps_the_chosen_files(browse, member, dark):
    page, theme = browse(member, "/runs/", dark=dark), "dark" if dark else "light"
    page.locator("summary", has_text="Import").click()
    page.get_by_role("link", name="Inspect, verifiers or lm-eval logs").click()
    button = page.get_by_role("button", name="Import")
    button.click()
    expect(page.get_by_role("alert")).to_contain_text("Choose the files")
    page.locator("[name=results]").set_input_files(list((LOGS / "lm-eval/trained").iterdir()))
    page.locator("[name=baseline]").set_input_files(list((LOGS / "lm-eval/base").iterdir()))
    button.click()
    page.get_by_label("exact_match,strict-match").check()
    screenshot(page, f"import-logs-{theme}")
    assert_accessible(page)
    button.click()
    expect(page.locator("h1")).to_contain_text("lm-eval gsm8k_local base and trained")
    screenshot(page, f"imported-run-{theme}")
    assert Run.objects.get().evidence.comparison["fixed"] == 2
