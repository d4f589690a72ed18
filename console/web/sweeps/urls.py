from django.urls import path

from console.web.sweeps import views

urlpatterns = [
    path("sweeps/", views.sweeps, name="sweeps"),
    path("sweeps/<uuid:sweep_id>/", views.sweep, name="sweep"),
    path("sweeps/<uuid:sweep_id>/stop/", views.stop, name="stop-sweep"),
]
