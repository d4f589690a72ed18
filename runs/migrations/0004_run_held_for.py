from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0003_attempt_usage'),
    ]

    operations = [
        migrations.AddField(
            model_name='run',
            name='held_for',
            field=models.TextField(null=True),
        ),
    ]
