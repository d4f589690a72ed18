from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0009_metric_ids_by_step'),
    ]

    operations = [
        migrations.AddIndex(
            model_name='evidence',
            index=models.Index(fields=['run'], include=('verdict',), name='verdicts'),
        ),
    ]
