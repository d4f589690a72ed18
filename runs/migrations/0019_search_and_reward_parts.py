import django.db.models.deletion
import django.db.models.fields.json
import django.db.models.functions.comparison
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0018_endpoints'),
    ]

    operations = [
        migrations.CreateModel(
            name='PartTally',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('phase', models.CharField(max_length=10)),
                ('step', models.BigIntegerField()),
                ('name', models.CharField(max_length=256)),
                ('count', models.BigIntegerField()),
                ('total', models.FloatField()),
            ],
        ),
        migrations.CreateModel(
            name='SearchBlock',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('number', models.BigIntegerField()),
                ('size', models.IntegerField(default=0)),
                ('slots', models.BinaryField(default=b'')),
            ],
        ),
        migrations.AddField(
            model_name='attempt',
            name='reward_parts',
            field=models.JSONField(null=True),
        ),
        migrations.AlterField(
            model_name='attempt',
            name='run',
            field=models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='attempts', to='runs.run'),
        ),
        migrations.AlterField(
            model_name='trace',
            name='attempt',
            field=models.OneToOneField(db_constraint=False, on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='trace', serialize=False, to='runs.attempt'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(condition=models.Q(('group', None), _negated=True), fields=['run', 'group', 'seq'], name='attempts_of_a_group'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(fields=['run', 'reward', 'seq'], name='attempts_by_reward'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(models.F('run'), django.db.models.functions.comparison.Cast(django.db.models.fields.json.KeyTextTransform('completion_tokens', 'usage'), models.BigIntegerField()), models.F('seq'), condition=models.Q(('usage__isnull', False)), name='attempts_by_length'),
        ),
        migrations.AddIndex(
            model_name='attempt',
            index=models.Index(condition=models.Q(('grading__truncated', True)), fields=['run', 'seq'], name='attempts_cut_off'),
        ),
        migrations.AddField(
            model_name='parttally',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='part_tallies', to='runs.run'),
        ),
        migrations.AddField(
            model_name='searchblock',
            name='run',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='search_blocks', to='runs.run'),
        ),
        migrations.AddConstraint(
            model_name='parttally',
            constraint=models.UniqueConstraint(fields=('run', 'step', 'phase', 'name'), name='one_tally_per_part'),
        ),
        migrations.AddConstraint(
            model_name='searchblock',
            constraint=models.UniqueConstraint(fields=('run', 'number'), name='one_filter_per_block'),
        ),
        # Without compression, a search can read single slots.
        migrations.RunSQL('ALTER TABLE runs_searchblock ALTER COLUMN slots SET STORAGE EXTERNAL', migrations.RunSQL.noop),
    ]
