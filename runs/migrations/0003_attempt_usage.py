from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0002_initial'),
    ]

    operations = [
        migrations.AddField(
            model_name='attempt',
            name='usage',
            field=models.JSONField(null=True),
        ),
    ]
