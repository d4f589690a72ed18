from django.db import migrations
from django.db.models.functions import Now

REASON = "Heldout was upgraded before this run started, so no worker has its runtime any more. Resume or clone it."


def end_queued_runs(apps, schema_editor):
    """A runtime's digest covers Heldout's source, so these runs would wait, and reserve their limits, for ever."""
    queued = apps.get_model("runs", "Run").objects.filter(status="queued", spec__requires__has_key="training")
    queued.update(status="failed", reason=REASON, finished_at=Now(), released_at=Now(), ingested_at=Now())


class Migration(migrations.Migration):
    dependencies = [("recipes", "0007_blocking_checks"), ("runs", "0016_unstepped_evaluations")]

    operations = [migrations.RunPython(end_queued_runs, migrations.RunPython.noop)]
