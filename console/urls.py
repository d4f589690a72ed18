from django.urls import include, path

urlpatterns = [
    path("api/v1/", include("console.api.urls")),
    *(
        path("", include(f"console.web.{area}.urls"))
        for area in (
            "runs",
            "building",
            "plans",
            "sweeps",
            "evidence",
            "harbor",
            "results",
            "catalog",
            "tasks",
            "teams",
            "operations",
        )
    ),
]
