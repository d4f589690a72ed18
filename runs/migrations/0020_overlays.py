import uuid

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0019_search_and_reward_parts"),
        ("teams", "0002_token_expiry_and_submissions"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        # Outlines now hold times and sums. They are derived from the points, and the reconciler makes them again. The
        # column's new name keeps a worker that is not upgraded yet from writing the old form.
        migrations.RunSQL("TRUNCATE runs_metricoutline", "TRUNCATE runs_metricoutline"),
        migrations.RenameField("metricoutline", "points", "kept"),
        migrations.AddField("metricpoint", "wall_time", models.FloatField(null=True)),
        migrations.AddField("run", "gpu_idle_seconds", models.FloatField(null=True)),
        migrations.CreateModel(
            name="ChartView",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=100)),
                ("query", models.TextField()),
                ("saved_at", models.DateTimeField(auto_now=True)),
                (
                    "saved_by",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="chart_views",
                        to="teams.team",
                    ),
                ),
            ],
            options={"constraints": [models.UniqueConstraint(fields=("team", "name"), name="one_chart_view_per_name")]},
        ),
    ]
