from django.urls import path

from console.web.harbor import views

urlpatterns = [
    path("tasks/harbor/", views.new_tasks, name="new-harbor-tasks"),
    path("tasks/harbor/<uuid:run_id>/", views.check, name="harbor-check"),
    path("import/harbor/", views.new_job, name="import-harbor-job"),
]
