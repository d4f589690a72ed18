from django.urls import include, path, re_path
from django.views.generic import TemplateView
from drf_spectacular.views import SpectacularJSONAPIView

from console.api import (
    account,
    attempts,
    catalog,
    charts,
    chats,
    cluster_jobs,
    drafts,
    endpoints,
    eval_logs,
    evidence,
    external,
    findings,
    graders,
    harbor,
    media,
    monitoring,
    outputs,
    quotas,
    recipes,
    runs,
    sweeps,
    task_sets,
    teams,
    webhooks,
    workers,
)
from console.api.deletion import DeleteView, Dependents
from console.api.problems import no_such_route

app_name = "api"
_of_a_run = [
    # The run
    path("", runs.Detail.as_view(), name="run"),
    path("stop/", runs.Stop.as_view(), name="stop"),
    path("limits/", runs.RaiseLimits.as_view(), name="limits"),
    path("release/", runs.Release.as_view(), name="release"),
    path("resume/", runs.Resume.as_view(), name="resume"),
    path("dependents/", Dependents.as_view(), name="run-dependents"),
    # An external run's reports
    path("events/", external.Events.as_view(), name="events"),
    path("log-text/", external.LogText.as_view(), name="log-text"),
    path("output-file/", external.OutputFile.as_view(), name="output-file"),
    path("heartbeat/", external.Heartbeat.as_view(), name="heartbeat"),
    path("finish/", external.FinishRun.as_view(), name="finish"),
    # Attempts
    path("attempts/", attempts.Attempts.as_view(), name="attempts"),
    path("attempts.csv", attempts.AttemptsCsv.as_view(), name="attempts-csv"),
    path("attempts.jsonl", attempts.AttemptsJsonLines.as_view(), name="attempts-jsonl"),
    path("attempts/<int:seq>/", attempts.AttemptDetail.as_view(), name="attempt"),
    path("attempts/<int:seq>/trajectory/", attempts.Trajectory.as_view(), name="trajectory"),
    path("attempts/<int:seq>/group/", findings.Group.as_view(), name="attempt-group"),
    path("task/", findings.TaskHistory.as_view(), name="task"),
    path("findings/", findings.Findings.as_view(), name="findings"),
    path("reward-parts/", findings.RewardParts.as_view(), name="reward-parts"),
    path("trajectories.zip", attempts.Trajectories.as_view(), name="trajectories"),
    path("rejections/", attempts.Rejections.as_view(), name="rejections"),
    # Metrics and log
    path("metrics/", monitoring.Metrics.as_view(), name="metrics"),
    path("metrics/<int:series_id>/points/", monitoring.Points.as_view(), name="points"),
    path("steps/", monitoring.Steps.as_view(), name="steps"),
    path("health/", monitoring.Health.as_view(), name="health"),
    path("logs/", monitoring.Logs.as_view(), name="logs"),
    path("logs/search/", monitoring.Search.as_view(), name="log-search"),
    # Comparison and evidence
    path("comparison/", evidence.RunComparison.as_view(), name="comparison"),
    path("validation/", evidence.RunValidation.as_view(), name="validation"),
    path("comparison/changes/", evidence.ChangedTasks.as_view(), name="changed-tasks"),
    path("comparison/context/", evidence.Context.as_view(), name="comparison-context"),
    path("compare/", evidence.CompareRuns.as_view(), name="compare"),
    path("agreement/", evidence.RunAgreement.as_view(), name="agreement"),
    path("evidence/", evidence.Export.as_view(), name="bundle"),
    path("evidence/check/", evidence.RecheckEvidence.as_view(), name="check-evidence"),
    path("report/", evidence.Report.as_view(), name="report"),
    path("share/", evidence.Share.as_view(), name="share"),
    path("reproduce/", evidence.Reproduce.as_view(), name="reproduce"),
    # Outputs and model
    path("outputs/", outputs.Outputs.as_view(), name="outputs"),
    # A file's name may hold a line break, which the `path` converter would not match.
    re_path(r"^outputs/(?P<path>[\s\S]+)\Z", outputs.Download.as_view(), name="output"),
    path("unstored/", outputs.Unstored.as_view(), name="unstored"),
    path("model/", outputs.Model.as_view(), name="model"),
    path("model/download/", outputs.ModelDownload.as_view(), name="download-model"),
    path("model/card/", outputs.Card.as_view(), name="model-card"),
    path("model/merge/", outputs.Merge.as_view(), name="merge"),
    path("model/hub/", outputs.Hub.as_view(), name="hub-repository"),
    path("chat/", chats.Chats.as_view(), name="chat"),
    path("chat/turns/", chats.Turns.as_view(), name="chat-turns"),
    path("chat/turns/<int:turn_id>/", chats.Turn.as_view(), name="chat-turn"),
    path("dataset.jsonl", outputs.Dataset.as_view(), name="dataset"),
]

urlpatterns = [
    # Runs
    path("runs/", runs.Runs.as_view(), name="runs"),
    path("runs/preview/", runs.Preview.as_view(), name="preview"),
    path("runs/attention/", runs.Attention.as_view(), name="attention"),
    path("runs/<uuid:run_id>/", include(_of_a_run)),
    path("imports/", evidence.Imports.as_view(), name="imports"),
    path("eval-logs/", eval_logs.EvalLogs.as_view(), name="eval-logs"),
    path("public-key/", evidence.PublicKey.as_view(), name="public-key"),
    # Charts
    path("metrics/", charts.Overlay.as_view(), name="overlay"),
    path("chart-views/", charts.ChartViews.as_view(), name="chart-views"),
    path("chart-views/<uuid:view_id>/", charts.ChartViewDetail.as_view(), name="chart-view"),
    # Sweeps
    path("sweeps/", sweeps.Sweeps.as_view(), name="sweeps"),
    path("sweeps/<uuid:sweep_id>/", sweeps.SweepDetail.as_view(), name="sweep"),
    path("sweeps/<uuid:sweep_id>/stop/", sweeps.StopSweep.as_view(), name="stop-sweep"),
    # Recipes
    path("recipes/", recipes.Recipes.as_view(), name="recipes"),
    path("recipes/<str:recipe_id>/", recipes.RecipeDetail.as_view(), name="recipe"),
    path("recipes/<str:recipe_id>/qualify/", recipes.Qualify.as_view(), name="qualify"),
    path("recipes/<str:recipe_id>/versions/", recipes.Versions.as_view(), name="recipe-versions"),
    path("recipes/<str:recipe_id>/export/", recipes.ExportRecipe.as_view(), name="export-recipe"),
    path("recipes/<str:recipe_id>/dependents/", Dependents.as_view(), name="recipe-dependents"),
    # Drafts
    path("drafts/", drafts.Drafts.as_view(), name="drafts"),
    path("drafts/import/", drafts.Import.as_view(), name="import-draft"),
    path("drafts/<uuid:draft_id>/", drafts.DraftDetail.as_view(), name="draft"),
    path("drafts/<uuid:draft_id>/review/", drafts.Review.as_view(), name="draft-review"),
    path("drafts/<uuid:draft_id>/launch/", drafts.Launch.as_view(), name="launch-draft"),
    path("drafts/<uuid:draft_id>/export/", drafts.Export.as_view(), name="export-draft"),
    # Catalog
    path("environments/", catalog.Environments.as_view(), name="environments"),
    path("environments/<str:entry_id>/", catalog.EnvironmentDetail.as_view(), name="environment"),
    path("environments/<str:entry_id>/saved/", catalog.Saved.as_view(), name="saved-environment"),
    path("plays/", catalog.Plays.as_view(), name="plays"),
    path("plays/<uuid:play_id>/", catalog.PlayDetail.as_view(), name="play"),
    path("plays/<uuid:play_id>/moves/", catalog.Moves.as_view(), name="play-moves"),
    # Task sets
    re_path(r"^media/(?P<sha256>[0-9a-f]{64})/$", media.MediaFile.as_view(), name="media"),
    path("task-sets/", task_sets.TaskSets.as_view(), name="task-sets"),
    path("task-sets/preview/", task_sets.Preview.as_view(), name="preview-tasks"),
    path("task-sets/dataset/", task_sets.Dataset.as_view(), name="fetch-dataset"),
    path("task-sets/<uuid:task_set_id>/", task_sets.TaskSetDetail.as_view(), name="task-set"),
    path("task-sets/<uuid:task_set_id>/tasks/", task_sets.Tasks.as_view(), name="set-tasks"),
    path("task-sets/<uuid:task_set_id>/file/", task_sets.TaskSetFile.as_view(), name="download-task-set"),
    path("task-sets/<uuid:task_set_id>/dependents/", Dependents.as_view(), name="task-set-dependents"),
    # Graders
    path("graders/", graders.GraderFiles.as_view(), name="grader-files"),
    path("graders/<uuid:grader_id>/", graders.GraderFileDetail.as_view(), name="grader-file"),
    path("graders/<uuid:grader_id>/file/", graders.GraderSource.as_view(), name="download-grader"),
    path("graders/<uuid:grader_id>/dependents/", Dependents.as_view(), name="grader-dependents"),
    path("grader-checks/", graders.GraderChecks.as_view(), name="grader-checks"),
    path("grader-checks/<uuid:check_id>/", graders.GraderCheckDetail.as_view(), name="grader-check"),
    # Uploads
    path("uploads/", external.Uploads.as_view(), name="uploads"),
    path("uploads/<uuid:upload_id>/", DeleteView.as_view(), name="upload"),
    path("uploads/<uuid:upload_id>/dependents/", Dependents.as_view(), name="upload-dependents"),
    # Harbor
    path("harbor/tasks/", harbor.Tasks.as_view(), name="harbor-tasks"),
    path("harbor/tasks/<uuid:run_id>/", harbor.Check.as_view(), name="harbor-check"),
    path("harbor/jobs/", harbor.Jobs.as_view(), name="harbor-jobs"),
    # Workers
    path("workers/", workers.Workers.as_view(), name="workers"),
    path("workers/<uuid:worker_id>/", workers.WorkerDetail.as_view(), name="worker"),
    path("clusters/", workers.Clusters.as_view(), name="clusters"),
    path("quotas/", quotas.Quotas.as_view(), name="quotas"),
    path("quotas/<uuid:team_id>/", quotas.QuotaDetail.as_view(), name="quota"),
    path("harnesses/", workers.Harnesses.as_view(), name="harnesses"),
    # Account
    path("account/", account.Account.as_view(), name="account"),
    path("account/password/", account.Password.as_view(), name="password"),
    path("account/teams/", account.Teams.as_view(), name="teams"),
    path("account/teams/join/", account.Join.as_view(), name="join"),
    path("tokens/", account.Tokens.as_view(), name="tokens"),
    path("tokens/<uuid:token_id>/", account.TokenDetail.as_view(), name="token"),
    # Team
    path("team/", teams.TeamDetail.as_view(), name="team"),
    path("members/", teams.Members.as_view(), name="members"),
    path("members/<uuid:member_id>/", teams.MemberDetail.as_view(), name="member"),
    path("invitations/", teams.Invitations.as_view(), name="invitations"),
    path("invitations/<uuid:invitation_id>/", teams.InvitationDetail.as_view(), name="invitation"),
    path("secrets/", teams.Secrets.as_view(), name="secrets"),
    path("secrets/<str:name>/", teams.SecretDetail.as_view(), name="secret"),
    path("audit-log/", teams.AuditLog.as_view(), name="audit-log"),
    path("spending/", teams.Spending.as_view(), name="spending"),
    path("spending/charges/", teams.Charges.as_view(), name="charges"),
    # Endpoints
    path("endpoints/", endpoints.Endpoints.as_view(), name="endpoints"),
    path("endpoints/<str:endpoint_name>/", endpoints.EndpointDetail.as_view(), name="endpoint"),
    # Webhooks
    path("webhooks/", webhooks.Webhooks.as_view(), name="webhooks"),
    path("webhooks/<uuid:webhook_id>/", webhooks.WebhookDetail.as_view(), name="webhook"),
    path("webhooks/<uuid:webhook_id>/test/", webhooks.WebhookTest.as_view(), name="webhook-test"),
    path("webhooks/<uuid:webhook_id>/deliveries/", webhooks.Deliveries.as_view(), name="deliveries"),
    # A cluster job's own reports
    path("jobs/<uuid:job_run_id>/<str:operation>/", cluster_jobs.JobReports.as_view(), name="job-reports"),
    # The API itself
    path("schema/", SpectacularJSONAPIView.as_view(authentication_classes=[]), name="schema"),
    path("docs/", TemplateView.as_view(template_name="api/docs.html"), name="docs"),
    re_path(r"", no_such_route, name="no-such-route"),
]
