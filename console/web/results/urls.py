from django.urls import include, path

from console.web.results import evaluate, model

_of_a_run = [
    path("model/", model.model, name="run-model"),
    path("model/download/", model.download, name="download-model"),
    path("model/card/", model.card, name="model-card"),
    path("model/merge/", model.merge_weights, name="merge"),
    path("dataset.jsonl", model.dataset, name="dataset"),
]
urlpatterns = [
    path("runs/<uuid:run_id>/", include(_of_a_run)),
    path("evaluate/", evaluate.evaluate, name="evaluate"),
]
