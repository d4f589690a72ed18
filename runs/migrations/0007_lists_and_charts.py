import django.db.models.deletion
import django.db.models.fields.json
from django.db import migrations, models

# Outlines of the series that are stored already, as `runs.queries.metrics` thins them. Postgres sorts NaN highest.
OUTLINES = """
    INSERT INTO runs_metricoutline (series_id, count, points)
    SELECT series.id, series.count, (
        SELECT string_agg(int8send(seq) || int8send(coalesce(step, -1)) || float8send(value), '' ORDER BY seq)
        FROM runs_metricpoint
        WHERE series_id = series.id AND seq = ANY(ARRAY[1, series.count] || ARRAY(
            SELECT unnest(ARRAY[(min(ARRAY[value, seq]))[2], -(max(ARRAY[value, -seq]))[2]])::bigint
            FROM runs_metricpoint WHERE series_id = series.id AND seq <= series.count
            GROUP BY (seq - 1) >> ceil(ln(series.count / 499.0) / ln(2) - 1e-12)::int
        ))
    )
    FROM runs_metricseries AS series WHERE series.count > 1000
"""


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0006_attempts_at_scale'),
    ]

    operations = [
        migrations.CreateModel(
            name='MetricOutline',
            fields=[
                ('series', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='outline', serialize=False, to='runs.metricseries')),
                ('count', models.BigIntegerField()),
                ('points', models.BinaryField()),
            ],
        ),
        migrations.AddField(
            model_name='evidence',
            name='verdict',
            field=models.GeneratedField(db_persist=True, expression=django.db.models.fields.json.KeyTextTransform('verdict', 'comparison'), output_field=models.TextField()),
        ),
        migrations.RunSQL(OUTLINES, migrations.RunSQL.noop),
    ]
