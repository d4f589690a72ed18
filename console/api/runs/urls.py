from django.urls import include, path, re_path

from console.api.runs import attempts, attention, control, launch, logs, metrics, outputs, spending

_of_a_run = [
    path("", control.Detail.as_view(), name="run"),
    path("stop/", control.Stop.as_view(), name="stop"),
    path("limits/", control.RaiseLimits.as_view(), name="limits"),
    path("release/", control.Release.as_view(), name="release"),
    path("resume/", launch.Resume.as_view(), name="resume"),
    path("attempts/", attempts.Attempts.as_view(), name="attempts"),
    path("attempts/<int:seq>/", attempts.AttemptDetail.as_view(), name="attempt"),
    path("rejections/", attempts.Rejections.as_view(), name="rejections"),
    path("metrics/", metrics.Metrics.as_view(), name="metrics"),
    path("metrics/<int:series_id>/points/", metrics.Points.as_view(), name="points"),
    path("steps/", metrics.Steps.as_view(), name="steps"),
    path("health/", metrics.Health.as_view(), name="health"),
    path("logs/search/", logs.Search.as_view(), name="log-search"),
    path("logs/", logs.Logs.as_view(), name="logs"),
    path("unstored/", outputs.Unstored.as_view(), name="unstored"),
    path("outputs/", outputs.Outputs.as_view(), name="outputs"),
    # A file's name may hold a line break, which the `path` converter would not match.
    re_path(r"^outputs/(?P<path>[\s\S]+)\Z", outputs.Download.as_view(), name="output"),
]
urlpatterns = [
    path("runs/", launch.Runs.as_view(), name="runs"),
    path("runs/preview/", launch.Preview.as_view(), name="preview"),
    path("runs/attention/", attention.Attention.as_view(), name="attention"),
    path("runs/<uuid:run_id>/", include(_of_a_run)),
    path("spending/", spending.Spending.as_view(), name="spending"),
    path("spending/charges/", spending.Charges.as_view(), name="charges"),
]
