from django.urls import include, path

from console.web.evidence import between, comparison, files, imports

_of_a_run = [
    path("comparison/", comparison.comparison, name="comparison"),
    path("comparison/check/", comparison.check_again, name="check-evidence"),
    path("comparison/share/", comparison.share, name="share-report"),
    path("comparison/revoke/", comparison.revoke, name="revoke-report"),
    path("comparison/reproduce/", comparison.reproduce_run, name="reproduce-run"),
    path("evidence/", files.bundle, name="bundle"),
    path("report/", files.report, name="report"),
    path("attempts.csv", files.attempts_csv, name="attempts-csv"),
    path("attempts.jsonl", files.attempts_json_lines, name="attempts-jsonl"),
    path("trajectories.zip", files.trajectories, name="trajectories"),
    path("attempts/<int:seq>/trajectory/", files.trajectory, name="trajectory"),
]
urlpatterns = [
    path("runs/<uuid:run_id>/", include(_of_a_run)),
    path("compare/", between.compare, name="compare"),
    path("import/", imports.import_page, name="import-bundle"),
    path("shared/<str:key>/", files.shared_report, name="shared-report"),
]
