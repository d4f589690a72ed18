"""The console beside an MLflow server, on one Postgres. docs/performance.md has the method."""
