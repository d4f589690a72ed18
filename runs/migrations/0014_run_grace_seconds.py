from django.db import migrations, models


def copy_from_specification(apps, schema_editor):
    runs = apps.get_model("runs", "Run").objects
    for run in runs.filter(status__in=["queued", "running"], spec__has_key="grace_seconds").only("spec"):
        runs.filter(pk=run.pk).update(grace_seconds=run.spec["grace_seconds"])


class Migration(migrations.Migration):
    dependencies = [("runs", "0013_output_versions")]

    operations = [
        migrations.AddField(model_name="run", name="grace_seconds", field=models.PositiveIntegerField(null=True)),
        migrations.RunPython(copy_from_specification, migrations.RunPython.noop),
    ]
