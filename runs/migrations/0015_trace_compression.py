from django.db import migrations

# Postgres's default compression took a third of its time for each attempt. Stored traces stay as they are, and a
# server that was built without LZ4 keeps the default.
LZ4 = """
    DO $$ BEGIN
        ALTER TABLE runs_trace ALTER COLUMN content SET COMPRESSION lz4;
    EXCEPTION WHEN feature_not_supported THEN NULL;
    END $$
"""


class Migration(migrations.Migration):
    dependencies = [("runs", "0014_run_grace_seconds")]

    operations = [migrations.RunSQL([LZ4], "ALTER TABLE runs_trace ALTER COLUMN content SET COMPRESSION default")]
