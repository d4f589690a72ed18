import django.db.models.deletion
import uuid
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('recipes', '0004_team_recipes_and_sweeps'),
        ('runs', '0005_worker_harnesses'),
        ('teams', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Play',
            fields=[
                ('id', models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ('environment', models.CharField(max_length=200, null=True)),
                ('recipe', models.CharField(max_length=200, null=True)),
                ('table', models.JSONField()),
                ('status', models.CharField(choices=[('working', 'Working'), ('ready', 'Ready'), ('closed', 'Closed')], default='working', max_length=10)),
                ('reason', models.TextField(null=True)),
                ('move', models.JSONField(null=True)),
                ('task_number', models.PositiveIntegerField(default=0)),
                ('messages', models.JSONField(default=list)),
                ('tools', models.JSONField(default=list)),
                ('note', models.TextField(null=True)),
                ('judgement', models.JSONField(null=True)),
                ('created_at', models.DateTimeField(auto_now_add=True)),
                ('member', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name='play', to='teams.membership')),
                ('worker', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='plays', to='runs.worker')),
            ],
        ),
    ]
