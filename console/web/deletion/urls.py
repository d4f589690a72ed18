from django.urls import path

from console.web.deletion import views

urlpatterns = [
    path("runs/<uuid:run_id>/delete/", views.confirm, name="delete-run"),
    path("recipes/<str:recipe_id>/delete/", views.confirm, name="delete-recipe"),
    path("tasks/<uuid:task_set_id>/delete/", views.confirm, name="delete-task-set"),
    path("tasks/graders/<uuid:grader_id>/delete/", views.confirm, name="delete-grader"),
    path("tasks/uploads/", views.uploads, name="uploads"),
    path("tasks/uploads/<uuid:upload_id>/delete/", views.confirm, name="delete-upload"),
]
