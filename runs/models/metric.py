"""A run's metrics: a series for each name and phase, its points and its outline; and saved views of charts."""

import uuid

from django.conf import settings
from django.db import models

from runs.models.run import Run
from teams.models import Team


class MetricSeries(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="metric_series", db_index=False)
    name = models.CharField(max_length=256)
    # Empty when the event named no phase. Phases never share a series.
    phase = models.CharField(max_length=10, default="")
    count = models.BigIntegerField(default=0)
    last_value = models.FloatField(null=True)
    # False for a series that an earlier version began. Its points' ids are made as they were then, so repeats match.
    ids_by_step = models.BooleanField(db_default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name", "phase"], name="one_series_per_name")]


class MetricPoint(models.Model):
    # A hash of the event where it can be told from a repeat; otherwise random.
    id = models.UUIDField(primary_key=True)
    # Checking the key for each point took two thirds of Postgres's time. The transaction that adds points also writes
    # their series' row, so none can be without one.
    series = models.ForeignKey(MetricSeries, models.CASCADE, related_name="points", db_index=False, db_constraint=False)
    # Order of arrival within the series, from 1.
    seq = models.BigIntegerField()
    step = models.BigIntegerField(null=True)
    # NaN and the infinities are kept as they are.
    value = models.FloatField()
    source = models.CharField(max_length=256, null=True)
    # In seconds since 1970: as the event gave it, or else when it arrived. Earlier versions stored none.
    wall_time = models.FloatField(null=True)

    class Meta:
        indexes = [models.Index(fields=["series", "seq"], name="points_in_order")]


class MetricOutline(models.Model):
    """A long series, thinned ahead of time, so that a chart reads only this and the points that came after it."""

    series = models.OneToOneField(MetricSeries, models.CASCADE, primary_key=True, related_name="outline")
    # How many of the series' points it stands for.
    count = models.BigIntegerField()
    # The bytes of an array of `runs.queries.metrics.POINT`.
    kept = models.BinaryField()


class ChartView(models.Model):
    """A named state of the Charts page. The whole team sees it."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.CASCADE, related_name="chart_views", db_index=False)
    name = models.CharField(max_length=100)
    # The page's query string.
    query = models.TextField()
    saved_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    saved_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "name"], name="one_chart_view_per_name")]
