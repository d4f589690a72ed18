from django.urls import include, path

from console.api.results import views

_of_a_run = [
    path("model/", views.Model.as_view(), name="model"),
    path("model/download/", views.Download.as_view(), name="download-model"),
    path("model/card/", views.Card.as_view(), name="model-card"),
    path("model/merge/", views.Merge.as_view(), name="merge"),
    path("dataset.jsonl", views.Dataset.as_view(), name="dataset"),
]
urlpatterns = [path("runs/<uuid:run_id>/", include(_of_a_run))]
