import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('runs', '0001_initial'),
        ('teams', '0001_initial'),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name='run',
            name='created_by',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to=settings.AUTH_USER_MODEL),
        ),
        migrations.AddField(
            model_name='run',
            name='parent',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='resumed_by', to='runs.run'),
        ),
        migrations.AddField(
            model_name='run',
            name='team',
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='runs', to='teams.team'),
        ),
        migrations.AddField(
            model_name='run',
            name='waits_for',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='awaited_by', to='runs.run'),
        ),
        migrations.AddField(
            model_name='document',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='documents', to='runs.run'),
        ),
        migrations.AddField(
            model_name='delivery',
            name='run',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='deliveries', to='runs.run'),
        ),
        migrations.AddField(
            model_name='charge',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='charges', to='runs.run'),
        ),
        migrations.AddField(
            model_name='attempt',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='attempts', to='runs.run'),
        ),
        migrations.AddField(
            model_name='logchunk',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='log_chunks', to='runs.run'),
        ),
        migrations.AddField(
            model_name='metricseries',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='metric_series', to='runs.run'),
        ),
        migrations.AddField(
            model_name='metricpoint',
            name='series',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='points', to='runs.metricseries'),
        ),
        migrations.AddField(
            model_name='output',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='outputs', to='runs.run'),
        ),
        migrations.AddField(
            model_name='phasetally',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='phase_tallies', to='runs.run'),
        ),
        migrations.AddField(
            model_name='rankexit',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='rank_exits', to='runs.run'),
        ),
        migrations.AddField(
            model_name='rejection',
            name='run',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='rejections', to='runs.run'),
        ),
        migrations.AddField(
            model_name='spoolposition',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='spool_positions', to='runs.run'),
        ),
        migrations.AddField(
            model_name='steptally',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='step_tallies', to='runs.run'),
        ),
        migrations.AddField(
            model_name='upload',
            name='team',
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='uploads', to='teams.team'),
        ),
        migrations.AddField(
            model_name='webhook',
            name='team',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='webhooks', to='teams.team'),
        ),
        migrations.AddField(
            model_name='delivery',
            name='webhook',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='deliveries', to='runs.webhook'),
        ),
        migrations.AddField(
            model_name='run',
            name='worker',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='runs', to='runs.worker'),
        ),
        migrations.AddField(
            model_name='charge',
            name='worker',
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='charges', to='runs.worker'),
        ),
        migrations.AddConstraint(
            model_name='document',
            constraint=models.UniqueConstraint(fields=('run', 'path'), name='one_document_per_path'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(fields=['run', 'seq'], name='attempts_in_order'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(fields=['run', 'phase', 'outcome', 'seq'], name='attempts_by_outcome'),
        ),
        migrations.AddConstraint(
            model_name='logchunk',
            constraint=models.UniqueConstraint(fields=('run', 'offset'), name='one_chunk_per_offset'),
        ),
        migrations.AddConstraint(
            model_name='metricseries',
            constraint=models.UniqueConstraint(fields=('run', 'name', 'phase'), name='one_series_per_name'),
        ),
        migrations.AddIndex(
            model_name='metricpoint',
            index=models.Index(fields=['series', 'seq'], name='points_in_order'),
        ),
        migrations.AddConstraint(
            model_name='output',
            constraint=models.UniqueConstraint(fields=('run', 'path'), name='one_output_per_path'),
        ),
        migrations.AddConstraint(
            model_name='phasetally',
            constraint=models.UniqueConstraint(fields=('run', 'phase'), name='one_tally_per_phase'),
        ),
        migrations.AddConstraint(
            model_name='rankexit',
            constraint=models.UniqueConstraint(fields=('run', 'restart', 'rank'), name='one_exit_per_rank'),
        ),
        migrations.AddConstraint(
            model_name='spoolposition',
            constraint=models.UniqueConstraint(fields=('run', 'name'), name='one_position_per_spool'),
        ),
        migrations.AddConstraint(
            model_name='steptally',
            constraint=models.UniqueConstraint(fields=('run', 'phase', 'step'), name='one_tally_per_step'),
        ),
        migrations.AddIndex(
            model_name='delivery',
            index=models.Index(condition=models.Q(('status', 'pending')), fields=['next_try_at'], name='deliveries_due'),
        ),
        migrations.AddIndex(
            model_name='delivery',
            index=models.Index(fields=['webhook', '-created_at'], name='deliveries_by_webhook'),
        ),
        migrations.AddConstraint(
            model_name='delivery',
            constraint=models.UniqueConstraint(fields=('webhook', 'run', 'topic', 'occasion'), name='one_delivery_per_occasion'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(fields=['team', '-created_at'], name='runs_by_team'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(condition=models.Q(('concluded_at', None)), fields=['created_at'], name='runs_not_concluded'),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(condition=models.Q(('released_at', None)), fields=['worker'], name='runs_not_released'),
        ),
        migrations.AddConstraint(
            model_name='run',
            constraint=models.UniqueConstraint(fields=('team', 'idempotency_key'), name='one_run_per_key'),
        ),
        migrations.AddConstraint(
            model_name='charge',
            constraint=models.UniqueConstraint(fields=('run', 'month'), name='one_charge_per_month'),
        ),
    ]
