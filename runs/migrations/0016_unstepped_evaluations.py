from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("runs", "0015_trace_compression")]

    operations = [
        migrations.AddField("run", "trained_after", models.BigIntegerField(db_default=0, default=0)),
        migrations.AddField("phasetally", "after_seq", models.BigIntegerField(db_default=0, default=0)),
        migrations.AddField("phasetally", "mixed", models.BooleanField(db_default=False, default=False)),
    ]
