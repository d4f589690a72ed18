from django.urls import include, path, re_path

from console.web.runs import (
    attempts,
    control,
    details,
    harnesses,
    home,
    listing,
    log,
    metrics,
    outputs,
    overview,
    spending,
    workers,
)

_of_a_run = [
    path("", overview.overview, name="run"),
    path("progress/", overview.progress, name="run-progress"),
    path("attempts/", attempts.attempts, name="attempts"),
    path("attempts/<int:seq>/", attempts.attempt, name="attempt"),
    path("metrics/", metrics.metrics, name="run-metrics"),
    path("log/", log.log, name="run-log"),
    path("log/follow/", log.follow, name="follow-log"),
    path("log/download/", log.download, name="download-log"),
    path("unstored/store/", outputs.store, name="store-files"),
    path("unstored/discard/", outputs.discard, name="discard-files"),
    path("outputs/", outputs.outputs, name="run-outputs"),
    # A file's name may hold a line break, which the `path` converter would not match.
    re_path(r"^outputs/(?P<path>[\s\S]+)\Z", outputs.download, name="download-output"),
    path("details/", details.details, name="run-details"),
    path("details/rejections/", details.rejections, name="run-rejections"),
    path("edit/", control.edit, name="edit-run"),
    path("limits/", control.limits, name="raise-limits"),
    path("resume/", control.resume_run, name="resume-run"),
    path("stop/", control.stop, name="stop-run"),
    path("release/", control.release_run, name="release-run"),
]
urlpatterns = [
    path("", home.home, name="home"),
    path("runs/", listing.runs, name="runs"),
    path("runs/pick/", listing.pick_two, name="pick-runs"),
    path("runs/archive/", listing.archive, name="archive-runs"),
    path("runs/<uuid:run_id>/", include(_of_a_run)),
    path("workers/", workers.workers, name="workers"),
    path("workers/harnesses/", harnesses.harnesses, name="harnesses"),
    path("workers/<uuid:worker_id>/drain/", workers.drain, name="drain-worker"),
    path("spending/", spending.spending, name="spending"),
]
