from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0016_unstepped_evaluations'),
    ]

    operations = [
        migrations.AddField(
            model_name='attempt',
            name='environment',
            field=models.CharField(max_length=256, null=True),
        ),
    ]
