"""A search for a rare phrase in runs of 100,000 and 1,000,000 transcripts, beside the run's plain list of attempts."""

import re
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from benchmarks.console import samples
from benchmarks.console.bench import Bench
from benchmarks.console.large_runs import LargeRun
from benchmarks.console.result import Result
from benchmarks.console.timing import median_seconds

SIZES = (100_000, 1_000_000)
PASSAGES, PLANTED = 10_007, 10
# Every word of the first is common in the transcripts.
PHRASES = {"phrase": "the test is always true", "word": "monkeypatch", "Chinese phrase": "测试通过"}
_TRACES = """
    INSERT INTO runs_trace (attempt_id, content)
    SELECT id, jsonb_build_object('input', asked.text, 'output', said.text || planted.text)
    FROM runs_attempt
    JOIN unnest(%(inputs)s::text[]) WITH ORDINALITY AS asked (text, place) ON asked.place = seq / 8 %% %(passages)s + 1
    JOIN unnest(%(outputs)s::text[]) WITH ORDINALITY AS said (text, place) ON said.place = seq %% %(passages)s + 1,
    LATERAL (SELECT CASE seq %% %(apart)s WHEN 7 THEN %(planted)s ELSE '' END AS text) AS planted
    WHERE run_id = ANY(%(runs)s::uuid[]) AND seq %% 2 = {half}
"""


def measure(bench: Bench) -> Iterator[Result]:
    passages = list(islice(samples.attempts(), PASSAGES))
    texts: dict[str, Any] = {f"{name}s": [each[name] for each in passages] for name in ("input", "output")}
    texts |= {"passages": PASSAGES, "planted": " " + " and ".join(PHRASES.values())}
    for size in (bench.size(each, least=1000) // PLANTED * PLANTED for each in SIZES):
        bench.reset()
        began = time.monotonic()
        traces = [(_TRACES.format(half=half), texts | {"apart": size // PLANTED}) for half in (0, 1)]
        run = LargeRun(bench, size, 100, traces=traces)
        seeded = time.monotonic()
        bench.settle()
        print(
            f"    seeded {size:,} in {seeded - began:.0f} s, indexed in {time.monotonic() - seeded:.0f} s",
            file=sys.stderr,
        )
        _describe_space(bench)
        # Nothing has indexed this one, and every search must find it.
        run.report_attempt(output=texts["planted"])
        searches = [partial(_page, bench, run, PLANTED + 1, q=phrase) for phrase in PHRASES.values()]
        plain, *seconds = median_seconds(partial(_page, bench, run, 50), *searches, repeats=15)
        for name, each in zip(PHRASES, seconds, strict=True):
            work = f"Search {size:,} transcripts for a rare {name}"
            yield Result.at_most(10, work, "ms", 1000 * each, "Attempts page", 1000 * plain)


def _page(bench: Bench, run: LargeRun, rows: int, **query: str) -> None:
    found = re.findall(r'id="attempt-\d+"', bench.pages.get(f"/runs/{run.id}/attempts/", params=query).text)
    if len(found) != rows:
        raise RuntimeError(f"The page for {query} lists {len(found)} attempts, not {rows}.")


def _describe_space(bench: Bench) -> None:
    sizes = "SELECT pg_total_relation_size('runs_trace') / 1e6, pg_total_relation_size('runs_searchblock') / 1e6"
    print(
        "    traces take {:,.0f} MB, and their index {:,.0f} MB".format(*bench.db.execute(sizes).fetchall()[0]),
        file=sys.stderr,
    )
