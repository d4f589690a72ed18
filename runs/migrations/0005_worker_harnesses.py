from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0004_run_held_for'),
    ]

    operations = [
        migrations.AddField(
            model_name='worker',
            name='harnesses',
            field=models.JSONField(default=list),
        ),
    ]
