from django.urls import path

from console.api.deletion.views import Deleting, Dependents

urlpatterns = [
    path("runs/<uuid:run_id>/dependents/", Dependents.as_view(), name="run-dependents"),
    path("recipes/<str:recipe_id>/dependents/", Dependents.as_view(), name="recipe-dependents"),
    path("task-sets/<uuid:task_set_id>/dependents/", Dependents.as_view(), name="task-set-dependents"),
    path("graders/<uuid:grader_id>/dependents/", Dependents.as_view(), name="grader-dependents"),
    path("uploads/<uuid:upload_id>/dependents/", Dependents.as_view(), name="upload-dependents"),
    path("uploads/<uuid:upload_id>/", Deleting.as_view(), name="upload"),
]
