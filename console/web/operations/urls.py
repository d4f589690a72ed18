from django.urls import path

from console.web.operations import metrics, probes

urlpatterns = [
    path("healthz", probes.alive, name="alive"),
    path("readyz", probes.ready, name="ready"),
    path("metrics", metrics.scrape, name="prometheus"),
]
