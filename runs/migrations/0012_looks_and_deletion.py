import hashlib
import json

from django.db import migrations, models
from django.db.models import CASCADE


# These three are the application's rules as they were at this migration, which must not change with it.
def looks_taken(steps, final_step):
    return len(steps) + (final_step is not None and final_step not in steps and bool(steps - {None}))


def key_of(*parts):
    return int.from_bytes(hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest(), "big", signed=True)


def environment_of(spec):
    job = (spec or {}).get("job", {})
    if "recipe" not in job or job.get("qualification") or job["settings"].get("sweep") in ("baseline", "arm"):
        return None
    canonical = json.dumps(job["recipe"]["environment"], sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(canonical.encode()).hexdigest()


def count_the_looks_so_far(apps, schema_editor):
    """From the ids that sealed evidence kept. Its own verdicts stay, and those of later runs allow for it."""
    Evidence, Look, LookKey = (apps.get_model("runs", name) for name in ("Evidence", "Look", "LookKey"))
    for evidence in Evidence.objects.exclude(task_sample=[]).select_related("run").iterator(100):
        run = evidence.run
        evaluated = run.attempts.filter(phase="evaluation").exclude(outcome=None)
        look = Look.objects.create(
            run=run,
            count=looks_taken(set(evaluated.values_list("step", flat=True).distinct()), run.final_step),
            events=run.events_accepted,
            has_text=False,
            environment=environment_of(run.spec),
        )
        LookKey.objects.bulk_create(
            LookKey(look=look, key=key_of("id", task_id), is_id=True) for task_id in evidence.task_sample
        )
    # Postgres alters no table whose rows have checks pending.
    schema_editor.connection.check_constraints()


def _id():
    return models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


def _of_run(name):
    return models.OneToOneField("runs.run", CASCADE, primary_key=True, related_name=name, serialize=False)


class Migration(migrations.Migration):
    dependencies = [("runs", "0011_last_checkpoint")]

    operations = [
        migrations.AddField("run", "deleted_at", models.DateTimeField(null=True)),
        migrations.CreateModel(
            "PendingDeletion",
            [
                ("id", _id()),
                ("key", models.TextField(null=True)),
                ("run", models.OneToOneField("runs.run", CASCADE, null=True, related_name="+")),
            ],
        ),
        migrations.CreateModel(
            "TrainingRecord",
            [
                ("run", _of_run("training_record")),
                ("tasks", models.BinaryField()),
                ("weights", models.JSONField()),
                ("sources", models.JSONField()),
            ],
        ),
        migrations.CreateModel(
            "Look",
            [
                ("run", _of_run("look")),
                ("count", models.PositiveIntegerField()),
                ("events", models.BigIntegerField()),
                ("has_text", models.BooleanField()),
                ("environment", models.CharField(max_length=64, null=True)),
            ],
        ),
        migrations.CreateModel(
            "LookKey",
            [
                ("id", _id()),
                ("look", models.ForeignKey("runs.look", CASCADE, related_name="keys")),
                ("key", models.BigIntegerField(db_index=True)),
                ("is_id", models.BooleanField()),
            ],
        ),
        migrations.RunPython(count_the_looks_so_far, migrations.RunPython.noop),
        migrations.RemoveField("evidence", "task_sample"),
    ]
