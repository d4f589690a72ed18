"""Runs of many attempts, made with SQL: a baseline, steps of 8 tasks with 8 attempts each, and an evaluation."""

import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from benchmarks.console.bench import Bench
from benchmarks.console.seeding import copy_runs

STEP_ATTEMPTS = 64
FEWEST_ERRORS = 70
Statement = tuple[str, dict[str, Any]]
HEALTH = ("no_contrast_share", "truncation_rate", "completion_length", "entropy", "tokens_per_second", "logprob_gap")
REPLY = " ".join(f"Then {n} and {n * 37 % 101} make {n + n * 37 % 101}." for n in range(85))

# The chance of a pass rises from 30% to 60%, and one attempt in a hundred has a trace.
_ATTEMPTS = """
    INSERT INTO runs_attempt (id, run_id, seq, phase, task_id, attempt, step, outcome, reward, duration_ms, grading,
        has_trace, completion_fingerprint, received_at)
    SELECT hash::uuid, %(run)s::uuid, seq, phase, split || task, attempt, step, outcome,
        CASE outcome WHEN 'passed' THEN 1 WHEN 'failed' THEN 0 END, 200 + luck,
        jsonb_build_object('task', concat(split, task, ': what is ', task, ' + 17?'), 'expected', (task + 17)::text,
            'answer', (task + 17 + (outcome <> 'passed')::int)::text, 'reason', NULL, 'truncated', false,
            'reply_sha256', CASE WHEN phase <> 'training' THEN hash || hash END),
        seq %% %(traced)s = 0, decode(hash, 'hex'), now()
    FROM (
        SELECT *, md5(concat(%(run)s::uuid, seq)) AS hash, (hashint8(seq) & 65535) %% 1000 AS luck FROM (
            SELECT n + 1 AS seq, 'baseline' AS phase, 'test/' AS split, n AS task, 1 AS attempt, 0 AS step
            FROM generate_series(0, %(tasks)s::int - 1) AS n
            UNION ALL SELECT %(tasks)s + n + 1, 'training', 'train/', n / 8, n %% 8 + 1, n / %(each)s + 1
            FROM generate_series(0, %(training)s::int - 1) AS n
            UNION ALL SELECT %(tasks)s::int + %(training)s + n + 1, 'evaluation', 'test/', n, 1, %(steps)s
            FROM generate_series(0, %(tasks)s::int - 1) AS n
        ) AS places OFFSET 0
    ) AS drawn, LATERAL (
        SELECT CASE WHEN luck >= 1000 - %(errors)s THEN 'error' WHEN luck < 300 + 300 * step / %(steps)s THEN 'passed'
            ELSE 'failed' END AS outcome
    ) AS judged
"""
_COPIES = """
    INSERT INTO runs_attempt (id, run_id, seq, phase, task_id, attempt, step, outcome, reward, duration_ms, grading,
        has_trace, completion_fingerprint, received_at)
    SELECT encode(overlay(uuid_send(id) PLACING substr(uuid_send(copy), 1, 8) FROM 9), 'hex')::uuid, copy, seq, phase,
        task_id, attempt, step, outcome, reward, duration_ms, grading, has_trace, completion_fingerprint, received_at
    FROM runs_attempt, unnest(%(runs)s::uuid[]) AS copy WHERE run_id = %(model)s
"""
_TRACES = """
    INSERT INTO runs_trace (attempt_id, content)
    SELECT id, jsonb_build_object('input', grading -> 'task', 'output', %(reply)s::text)
    FROM runs_attempt WHERE run_id = ANY(%(runs)s::uuid[]) AND has_trace
"""
_TALLIES = """
    WITH steps AS (
        INSERT INTO runs_steptally (run_id, phase, step, passed, failed, scored, errors, in_progress, rewarded,
            reward_sum)
        SELECT run_id, phase, step, count(*) FILTER (WHERE outcome = 'passed'),
            count(*) FILTER (WHERE outcome = 'failed'), 0, count(*) FILTER (WHERE outcome = 'error'), 0,
            count(reward), coalesce(sum(reward), 0)
        FROM runs_attempt WHERE run_id = ANY(%(runs)s::uuid[]) GROUP BY run_id, phase, step ORDER BY 1, 2, 3
        RETURNING *
    )
    INSERT INTO runs_phasetally (run_id, phase, passed, failed, scored, errors, in_progress, rewarded, reward_sum,
        first_at, last_at, step)
    SELECT run_id, phase, sum(passed), sum(failed), 0, sum(errors), 0, sum(rewarded), sum(reward_sum), now(), now(),
        CASE WHEN phase = 'evaluation' THEN max(step) END
    FROM steps GROUP BY run_id, phase
"""
_COUNTERS = "UPDATE runs_run SET last_seq = %(seeded)s, events_accepted = %(seeded)s WHERE id = ANY(%(runs)s::uuid[])"
_CONSTRAINTS = """
    SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid), contype = 'p' FROM pg_constraint
    WHERE 'runs_attempt'::regclass IN (conrelid, confrelid) AND contype IN ('f', 'p') ORDER BY contype
"""
_INDEXES = "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = 'runs_attempt'"


class LargeRun:
    """A running external run of exactly this many attempts. `copies` more runs have the same ones.

    `traces` are statements that give every attempt one.
    """

    def __init__(
        self, bench: Bench, attempts: int, tasks: int, copies: int = 0, traces: Sequence[Statement] = ()
    ) -> None:
        self._bench, self._reported = bench, 0
        training = attempts - 2 * tasks - 1
        self.steps = training // STEP_ATTEMPTS + 1
        self.id: str = bench.api.launch(external=True, name=f"{attempts:,} attempts", final_step=self.steps)["id"]
        others = copy_runs(bench, self.id, [{"name": f"Copy {number}"} for number in range(copies)])
        shape = {"run": self.id, "tasks": tasks, "training": training, "steps": self.steps, "each": STEP_ATTEMPTS}
        # Of every thousand attempts. A small run has more, so that a list of errors fills its page at either size.
        shape["errors"] = max(1, FEWEST_ERRORS * 1000 // attempts)
        shape["traced"] = 1 if traces else 100
        every = {"runs": [self.id, *others], "reply": REPLY, "seeded": attempts - 1}
        with _without_indexes(bench):
            bench.db.execute(_ATTEMPTS, shape)
            bench.db.execute("ANALYZE runs_attempt")
            halves = [{"runs": half, "model": self.id} for half in (others[::2], others[1::2]) if half]
            _in_parallel(bench, [(_COPIES, half) for half in halves])
            tracing = [(text, every | values) for text, values in traces or [(_TRACES, {})]]
            _in_parallel(bench, [*tracing, (_TALLIES, every)])
        # Last, since the reconciler then begins to index the attempts.
        bench.db.execute(_COUNTERS, every)
        # The last attempt goes through the console, which rolls the steps up into the spans of the reward curve.
        for run_id in (self.id, *others):
            self.report_attempt(run_id)
        phases = bench.api.run(self.id)["phases"]
        assert sum(phase["attempts"] for phase in phases.values()) == attempts, phases

    def report_attempt(self, run_id: str | None = None, **fields: str) -> None:
        self._reported += 1
        task = {"phase": "training", "task_id": f"train/late-{self._reported}", "step": self.steps}
        self._report([{"kind": "task_completed", "outcome": "passed", "reward": 1, **task, **fields}], run_id)

    def report_health(self) -> None:
        """What a recipe reports at each step. As events, so that the console makes its own roll-ups of them."""
        for first in range(1, self.steps + 1, 1000):
            steps = range(first, min(first + 1000, self.steps + 1))
            values = ({name: step * (n + 37) % 97 / 997 for n, name in enumerate(HEALTH)} for step in steps)
            metric = {"kind": "metric", "phase": "training"}
            self._report([{**metric, "step": step, "values": each} for step, each in zip(steps, values, strict=True)])

    def finish(self) -> None:
        api, began = self._bench.api, time.monotonic()
        api.post(f"runs/{self.id}/finish/", json={"status": "succeeded"}, timeout=3600).raise_for_status()
        print(f"    sealed in {time.monotonic() - began:.0f} s", file=sys.stderr)
        comparison = api.read(f"runs/{self.id}/comparison/")
        assert comparison["pairs"], comparison["detail"]

    def _report(self, events: list[dict[str, Any]], run_id: str | None = None) -> None:
        answer = self._bench.api.post(f"runs/{run_id or self.id}/events/", json=events).json()
        assert answer.get("accepted") == len(events), answer


@contextmanager
def _without_indexes(bench: Bench) -> Iterator[None]:
    """Building each index once is quicker than adding to it ten million times. The constraints are checked anew."""
    constraints, indexes = bench.db.execute(_CONSTRAINTS).fetchall(), bench.db.execute(_INDEXES).fetchall()
    for table, name, _, _ in constraints:
        bench.db.execute(f"ALTER TABLE {table} DROP CONSTRAINT {name}")
    for name, _ in indexes:
        bench.db.execute(f"DROP INDEX IF EXISTS {name}")
    try:
        yield
    finally:
        _in_parallel(bench, [(definition, None) for _, definition in indexes])
        for table, name, definition, is_key in reversed(constraints):
            made = f"PRIMARY KEY USING INDEX {name}" if is_key else definition
            bench.db.execute(f"ALTER TABLE {table} ADD CONSTRAINT {name} {made}")


def _in_parallel(bench: Bench, statements: Sequence[tuple[str, dict[str, Any] | None]]) -> None:
    def execute(statement: tuple[str, dict[str, Any] | None]) -> None:
        with bench.connect() as db:
            db.execute("SET maintenance_work_mem = '1GB'; SET work_mem = '256MB'")
            db.execute("SET max_parallel_maintenance_workers = 0")
            db.execute(*statement)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(execute, statements))
