from django.urls import path

from console.api.tasks import grader_checks, graders, sets

urlpatterns = [
    path("task-sets/", sets.TaskSets.as_view(), name="task-sets"),
    path("task-sets/preview/", sets.Preview.as_view(), name="preview-tasks"),
    path("task-sets/dataset/", sets.Dataset.as_view(), name="fetch-dataset"),
    path("task-sets/<uuid:task_set_id>/", sets.TaskSetDetail.as_view(), name="task-set"),
    path("task-sets/<uuid:task_set_id>/tasks/", sets.Tasks.as_view(), name="set-tasks"),
    path("task-sets/<uuid:task_set_id>/file/", sets.TaskSetFile.as_view(), name="download-task-set"),
    path("graders/", graders.GraderFiles.as_view(), name="grader-files"),
    path("graders/<uuid:grader_id>/", graders.GraderFileDetail.as_view(), name="grader-file"),
    path("graders/<uuid:grader_id>/file/", graders.GraderSource.as_view(), name="download-grader"),
    path("grader-checks/", grader_checks.GraderChecks.as_view(), name="grader-checks"),
    path("grader-checks/<uuid:check_id>/", grader_checks.GraderCheckDetail.as_view(), name="grader-check"),
]
