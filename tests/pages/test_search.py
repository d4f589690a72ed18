"""Searching, filtering, sorting and exporting a run's attempts."""

import csv
import io
import json
import random
import re

import pytest

from runs.actions import indexing
from runs.actions.indexing import index_transcripts
from runs.actions.ingest import ingest
from runs.queries import search
from runs.queries.search import BLOCK, Search
from tests.pages.reading import address, links, text_of
from tests.support.runs import completion, external_run

CALL = {"id": "c", "type": "function", "function": {"name": "bash", "arguments": json.dumps({"run": 'cat "größe"'})}}
TRACES = [
    {"input": "Wie groß ist ÄRGER?", "output": "Ответ: СОРОК два"},
    {"messages": [{"role": "user", "content": "计算三加四"}, {"role": "assistant", "content": "答案是七。οδος"}]},
    {"messages": [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "No such\n  file (2)"}]},
    {"output": [{"role": "assistant", "content": [{"type": "text", "text": r"50% of \boxed{a_b} <b>"}]}]},
    {"input": {"question": "cafe\u0301 au lait", "seed": 987654}, "verifier": "3 tests FAILED"},
    {"output": "user"},
    {"output": "I can’t lift 12\u202fkg,\xa0sir", "verifier": {"score": -0.375}},
    {
        "input": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,Hack"}}]}
        ]
    },
]
FOUND = {
    **{"ärger": [1], "сорок ДВА": [1], "三加": [2], "七": [2], "ΟΔΟΣ": [2], "such file (2": [3], 'cat "größe"': [3]},
    **{r"\boxed{A_B}": [4], "0% o": [4], "café": [5], "987654": [5], "tests failed": [5], "user": [6]},
    **{"i can't": [7], "12 kg, sir": [7], "-0.375": [7], "hack": [], "image": []},
    **{"a.b": [], "5_%": [], "assistant": [], "content": [], "[": [], "'\"\\": [], "***=": [], "(?i)x": []},
}


@pytest.fixture
def run(owner):
    return external_run(owner)


@pytest.fixture
def listed(api, viewer, run):
    client = api(viewer)

    def seqs(**query):
        page = client.get(f"/api/v1/runs/{run.id}/attempts/", query).json()
        found = page["results"]
        while page["next"]:
            page = client.get(page["next"]).json()
            found += page["results"]
        return [row["seq"] for row in found]

    return seqs


def fill(run, count, name="filler"):
    ingest(run.id, [completion("training", f"{name}{n}", output=f"Step {n} of the work.") for n in range(count)])


def test_any_language_is_found_with_and_without_the_index(run, listed, monkeypatch):
    ingest(run.id, [completion("baseline", f"t{n}", **trace) for n, trace in enumerate(TRACES)])
    assert {phrase: listed(q=phrase) for phrase in FOUND} == FOUND
    fill(run, BLOCK)
    index_transcripts()
    assert run.search_blocks.get().size
    assert {phrase: listed(q=phrase) for phrase in FOUND} == FOUND
    monkeypatch.setattr(search, "FEW_LANES", 0)
    assert {phrase: listed(q=phrase) for phrase in FOUND} == FOUND


def test_the_index_misses_no_phrase_and_rules_out_most_attempts(run):
    chance, letters = random.Random(0), 'abcdeABCDE ßẞİıiIſsSǅǆΣσς中文😀\n\t"\\.*'
    texts = ["".join(chance.choices(letters, k=300)) for _ in range(BLOCK)]
    ingest(run.id, [completion("training", n, output=text) for n, text in enumerate(texts)])
    index_transcripts()
    run.refresh_from_db()
    for _ in range(40):
        at, start = chance.randrange(BLOCK), chance.randrange(280)
        found = Search(run, re.sub("[a-eA-E]", lambda letter: letter[0].swapcase(), texts[at][start : start + 16]))
        assert at + 1 in found.within(run.attempts.all()).values_list("seq", flat=True)
        assert len(found._lanes) < 8


def test_what_arrives_after_or_during_indexing_is_found_at_once(run, listed, monkeypatch):
    ingest(run.id, [{"kind": "task_started", "phase": "training", "task_id": name} for name in ("slow", "slower")])
    fill(run, BLOCK)
    index_transcripts()
    ingest(run.id, [completion("training", name, output="a needle at last") for name in ("slow", "new")])
    assert listed(q="needle at") == [1, BLOCK + 3]

    def fold_while_a_batch_arrives(text):
        ingest(run.id, [completion("training", "slower", output="another needle at last")])
        return search.fold(text)

    with monkeypatch.context() as patch:
        patch.setattr(indexing, "fold", fold_while_a_batch_arrives)
        index_transcripts()
    assert listed(q="another needle") == [2]
    index_transcripts()
    assert (listed(q="another needle"), run.search_blocks.count()) == ([2], 1)


def test_a_match_is_marked_in_the_list_and_in_its_transcript(run, web, viewer):
    turns = [{"role": "user", "content": "Go on."}] * 60 + [{"role": "tool", "content": "x " * 900 + "<i>Secret</i>"}]
    ingest(run.id, [completion("training", 1, messages=turns), completion("training", 2, output="no")])
    page = web(viewer).get(address("attempts", run), {"q": "secret<"})
    assert "&lt;i&gt;<mark>Secret&lt;</mark>/i&gt;" in page.text
    (link,) = links(page, "data-row")
    transcript = web(viewer).get(link).text
    assert '<details class="long" open>' in transcript
    assert "<mark>Secret&lt;</mark>" in transcript


@pytest.fixture
def varied(run):
    """For each attempt, its value of each key."""
    chance, keys, events = random.Random(1), [], []
    for number in range(120):
        reward, tokens, step, score = (chance.choice([None, 0, 1, 1, 20, 100]) for _ in range(4))
        cut = chance.choice([None, True, False])
        keys.append(
            {"reward": reward, "completion_tokens": tokens, "step": step, "truncated": cut, "reward_parts.a b": score}
        )
        details = {
            "usage": {"completion_tokens": tokens},
            "grading": {"truncated": cut},
            "reward_parts": {"a b": score},
        }
        names = {"group": f"g{number % 3}", "environment": f"e{number % 2}"}
        events.append(completion("training", number, reward=reward, step=step, **details, **names))
    assert ingest(run.id, events).accepted == len(events)
    return dict(enumerate(keys, 1))


@pytest.mark.parametrize("key", ["reward", "completion_tokens", "step", "truncated", "reward_parts.a b"])
def test_every_order_pages_both_ways_with_missing_values_last(run, varied, listed, web, viewer, key):
    client = web(viewer)

    def shown(page):
        return [int(seq) for seq in re.findall(r'id="attempt-(\d+)"', page.text)]

    for sign in ("", "-"):
        seqs = sorted(varied, reverse=bool(sign))
        valued = sorted(
            (n for n in seqs if varied[n][key] is not None), key=lambda n: varied[n][key], reverse=bool(sign)
        )
        expected = valued + [n for n in seqs if varied[n][key] is None]
        assert listed(ordering=sign + key, limit=17) == expected
        last = client.get(address("attempts", run), {"ordering": sign + key, "cursor": "last"})
        assert shown(client.get(links(last, 'rel="prev"')[0])) + shown(last) == expected[-100:]
        for at in (len(valued) - 1, len(valued)):
            page = client.get(address("attempt", run, expected[at]), {"ordering": sign + key})
            around = [int(re.search(r"/(\d+)/\?", links(page, f'rel="{rel}"')[0])[1]) for rel in ("prev", "next")]
            assert around == [expected[at - 1], expected[at + 1]]


def test_filters(varied, listed):
    def having(key, *values):
        return [seq for seq, keys in varied.items() if keys[key] in values]

    assert listed(min_reward=0.5, max_reward="2e1") == having("reward", 1, 20)
    assert listed(min_completion_tokens=3) == having("completion_tokens", 20, 100)
    assert listed(max_step=0) == having("step", 0)
    assert listed(truncated="true") == having("truncated", True)
    assert listed(truncated="false") == having("truncated", False, None)
    assert listed(part="a b", max_part=0) == having("reward_parts.a b", 0)
    assert listed(group="g1", environment="e0") == list(range(5, 121, 6))


@pytest.mark.parametrize("query", ["ordering=grading", "min_reward=nan", "min_part=1", "truncated=x", "min_step=-1"])
def test_what_cannot_be_read_is_refused_by_name(run, api, web, viewer, query):
    answer = api(viewer).get(f"/api/v1/runs/{run.id}/attempts/?{query}")
    assert answer.status_code == 400
    assert query.partition("=")[0].removeprefix("min_") in answer.text
    assert web(viewer).get(f"{address('attempts', run)}?{query}").status_code == 400


def test_a_list_leaves_out_the_opening_that_tasks_share(run, web, viewer):
    rules = {"maths": "You are careful. " * 40 + "Question: ", "words": "请仔细阅读下面的题目并且回答" * 40 + "。"}
    tasks = [
        rules["maths"] + "What is 2 + 3?",
        rules["maths"] + "What is 7 + 1?",
        rules["words"] + "甲",
        rules["words"] + "乙",
    ]
    ingest(run.id, [completion("training", n, input=task) for n, task in enumerate([*tasks, "Short and alone."])])
    page = text_of(web(viewer).get(address("attempts", run)))
    assert all(text in page for text in ("…What is 2 + 3?", "…What is 7 + 1?", "…甲", "…乙", " Short and alone."))
    assert "careful" not in page
    assert "…What is 7 + 1?" in text_of(web(viewer).get(address("attempts", run), {"task_id": 1}))


def test_a_story_that_only_two_tasks_share_is_kept(run, api, viewer):
    stories = [f"Story {n // 2} is about a train that leaves at noon. Question {n}?" for n in range(20)]
    ingest(run.id, [completion("training", n, input="Think first. " * 20 + story) for n, story in enumerate(stories)])
    rows = api(viewer).get(f"/api/v1/runs/{run.id}/attempts/").json()["results"]
    assert [row["distinct_task"] for row in rows] == [f"…{story}" for story in stories]


def test_exports_can_include_transcripts(run, api, viewer):
    ingest(run.id, [completion("baseline", n, **trace) for n, trace in enumerate([*TRACES, {}])])

    def export(kind, **query):
        return b"".join(api(viewer).get(f"/api/v1/runs/{run.id}/attempts.{kind}", query).streaming_content).decode()

    assert [json.loads(line)["trace"] for line in export("jsonl", transcripts="true").splitlines()] == [*TRACES, None]
    assert "trace" not in export("jsonl")
    (row,) = csv.DictReader(io.StringIO(export("csv", transcripts="true", q="七")))
    assert row["transcript"] == "user: 计算三加四\n\nassistant: 答案是七。οδος"
