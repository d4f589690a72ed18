from django.urls import path

from console.web.tasks import graders, importing, sets

urlpatterns = [
    path("tasks/", sets.task_sets, name="task-sets"),
    path("tasks/new/", importing.new, name="new-task-set"),
    path("tasks/new/dataset/", importing.dataset, name="fetch-dataset"),
    path("tasks/new/columns/", importing.columns, name="map-tasks"),
    path("tasks/<uuid:task_set_id>/", sets.task_set, name="task-set"),
    path("tasks/<uuid:task_set_id>/file/", sets.download, name="download-task-set"),
    path("tasks/graders/", graders.grader_files, name="grader-files"),
    path("tasks/graders/new/", graders.upload, name="upload-grader"),
    path("tasks/graders/<uuid:grader_id>/file/", graders.download, name="download-grader"),
]
