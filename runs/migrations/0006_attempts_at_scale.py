import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0005_worker_harnesses'),
    ]

    operations = [
        migrations.CreateModel(
            name='SpanTally',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('phase', models.CharField(max_length=10)),
                ('width', models.BigIntegerField()),
                ('number', models.BigIntegerField()),
                ('steps', models.BigIntegerField()),
                ('step', models.BigIntegerField()),
                ('passed', models.BigIntegerField()),
                ('failed', models.BigIntegerField()),
                ('rewarded', models.BigIntegerField()),
                ('reward_sum', models.FloatField()),
            ],
        ),
        migrations.RemoveIndex(
            model_name='attempt',
            name='attempts_by_outcome',
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(fields=['run', 'phase', 'seq'], name='attempts_of_a_phase'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(fields=['run', 'outcome', 'seq'], name='attempts_with_an_outcome'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(fields=['run', 'task_id', 'seq'], name='attempts_at_a_task'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(condition=models.Q(('step', None), _negated=True), fields=['run', 'step', 'seq'], name='attempts_of_a_step'),
        ),
        migrations.AddField(
            model_name='spantally',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='span_tallies', to='runs.run'),
        ),
        migrations.AddConstraint(
            model_name='spantally',
            constraint=models.UniqueConstraint(fields=('run', 'phase', 'number'), name='one_tally_per_span'),
        ),
        # By default a tenth of the table must change first, and until then the planner takes a new run for empty.
        migrations.RunSQL(
            'ALTER TABLE runs_attempt SET (autovacuum_analyze_scale_factor = 0.005, autovacuum_analyze_threshold = 10000)',
            'ALTER TABLE runs_attempt RESET (autovacuum_analyze_scale_factor, autovacuum_analyze_threshold)',
        ),
    ]
