import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0007_lists_and_charts'),
    ]

    operations = [
        migrations.AlterField(
            model_name='metricpoint',
            name='series',
            field=models.ForeignKey(db_constraint=False, db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='points', to='runs.metricseries'),
        ),
    ]
