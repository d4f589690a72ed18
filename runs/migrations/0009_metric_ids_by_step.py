from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0008_points_without_a_key_check'),
    ]

    operations = [
        migrations.AddField(
            model_name='metricseries',
            name='ids_by_step',
            field=models.BooleanField(db_default=False),
        ),
        # Numbers hardly compress, and trying took most of the time that it takes to store an outline.
        migrations.RunSQL(
            'ALTER TABLE runs_metricoutline ALTER COLUMN points SET STORAGE EXTERNAL',
            'ALTER TABLE runs_metricoutline ALTER COLUMN points SET STORAGE EXTENDED',
        ),
    ]
