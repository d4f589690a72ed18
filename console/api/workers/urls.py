from django.urls import path

from console.api.workers import harnesses, views

urlpatterns = [
    path("harnesses/", harnesses.Harnesses.as_view(), name="harnesses"),
    path("workers/", views.Workers.as_view(), name="workers"),
    path("workers/<uuid:worker_id>/", views.WorkerDetail.as_view(), name="worker"),
]
