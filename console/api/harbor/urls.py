from django.urls import path

from console.api.harbor import views

urlpatterns = [
    path("harbor/tasks/", views.Tasks.as_view(), name="harbor-tasks"),
    path("harbor/tasks/<uuid:run_id>/", views.Check.as_view(), name="harbor-check"),
    path("harbor/jobs/", views.Jobs.as_view(), name="harbor-jobs"),
    path("runs/<uuid:run_id>/attempts/<int:seq>/trajectory/", views.Trajectory.as_view(), name="trajectory"),
    path("runs/<uuid:run_id>/trajectories.zip", views.Trajectories.as_view(), name="trajectories"),
]
