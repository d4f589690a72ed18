from django.db import migrations, models

COUNTERS = ("passed", "failed", "scored", "errors", "in_progress", "rewarded", "reward_sum")
# An evaluation's tally held all its steps. Attempts with no step are in no step's tally, and come after all steps.
KEEP_THE_LAST_CHECKPOINT = f"""
    WITH stepped AS (
        SELECT run_id, max(step) AS step, {", ".join(f"sum({name}) AS {name}" for name in COUNTERS)}
        FROM runs_steptally WHERE phase = 'evaluation' GROUP BY run_id
    ), whole AS (
        SELECT pooled.id, last.step, pooled.passed + pooled.failed + pooled.scored + pooled.errors AS attempts,
            {", ".join(f"coalesce(last.{name}, pooled.{name} - stepped.{name}) AS {name}" for name in COUNTERS)}
        FROM runs_phasetally AS pooled JOIN stepped USING (run_id)
        LEFT JOIN runs_steptally AS last
            ON (last.run_id, last.phase, last.step) = (pooled.run_id, pooled.phase, stepped.step)
            AND {" AND ".join(f"pooled.{name} = stepped.{name}" for name in COUNTERS[:5])}
        WHERE pooled.phase = 'evaluation'
    )
    UPDATE runs_phasetally SET step = whole.step,
        earlier_attempts = whole.attempts - (whole.passed + whole.failed + whole.scored + whole.errors),
        {", ".join(f"{name} = whole.{name}" for name in COUNTERS)}
    FROM whole WHERE whole.id = runs_phasetally.id
"""
# Only for runs that are not sealed yet. All that is left of a rejected event is its beginning.
COUNT_LOST_RESULTS = """
    UPDATE runs_run SET results_lost = (
        SELECT count(*) FROM runs_rejection WHERE run_id = runs_run.id
            AND excerpt ~ 'task_completed|"baseline"|"evaluation"' AND excerpt !~ '"(metric|task_started|training)"'
    )
    WHERE events_rejected > 0 AND NOT EXISTS (SELECT FROM runs_evidence WHERE run_id = runs_run.id)
"""


class Migration(migrations.Migration):
    dependencies = [("runs", "0010_verdicts")]

    operations = [
        migrations.AddField("phasetally", "step", models.BigIntegerField(null=True)),
        migrations.AddField("phasetally", "earlier_attempts", models.BigIntegerField(db_default=0, default=0)),
        migrations.AddField("run", "results_lost", models.BigIntegerField(db_default=0, default=0)),
        migrations.AddField("run", "batch_refused", models.BooleanField(db_default=False, default=False)),
        migrations.RunSQL(KEEP_THE_LAST_CHECKPOINT, migrations.RunSQL.noop),
        migrations.RunSQL(COUNT_LOST_RESULTS, migrations.RunSQL.noop),
    ]
