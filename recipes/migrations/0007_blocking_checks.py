from django.db import migrations


def mark_checks_as_blocking(apps, schema_editor):
    """Before a check could be a warning, each one that failed blocked its recipe."""
    for qualification in apps.get_model("recipes", "Qualification").objects.iterator():
        qualification.checks = [{"blocking": True} | check for check in qualification.checks]
        qualification.save(update_fields=["checks"])


class Migration(migrations.Migration):
    dependencies = [("recipes", "0006_grader_checks")]

    operations = [migrations.RunPython(mark_checks_as_blocking, migrations.RunPython.noop)]
