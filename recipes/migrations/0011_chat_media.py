from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("recipes", "0010_chats")]

    operations = [
        migrations.AddField(model_name="chatturn", name="media", field=models.JSONField(default=list)),
    ]
