import uuid

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('teams', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='GraderFile',
            fields=[
                ('path', models.TextField()),
                ('key', models.TextField()),
                ('size', models.BigIntegerField()),
                ('sha256', models.CharField(max_length=64)),
                ('id', models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ('name', models.CharField(max_length=200)),
                ('functions', models.JSONField()),
                ('created_by', models.CharField(max_length=150)),
                ('created_at', models.DateTimeField(auto_now_add=True)),
                ('team', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='grader_files', to='teams.team')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('team', 'sha256'), name='one_grader_file_per_content')],
            },
        ),
        migrations.CreateModel(
            name='TaskSet',
            fields=[
                ('path', models.TextField()),
                ('key', models.TextField()),
                ('size', models.BigIntegerField()),
                ('sha256', models.CharField(max_length=64)),
                ('id', models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ('name', models.CharField(max_length=200)),
                ('adapter', models.CharField(default='task_set', max_length=50)),
                ('origin', models.TextField()),
                ('tasks', models.PositiveIntegerField()),
                ('splits', models.JSONField()),
                ('evaluation_only', models.BooleanField(default=False)),
                ('report', models.JSONField(default=dict)),
                ('created_by', models.CharField(max_length=150)),
                ('created_at', models.DateTimeField(auto_now_add=True)),
                ('team', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='task_sets', to='teams.team')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('team', 'sha256'), name='one_task_set_per_content')],
            },
        ),
    ]
