from django.urls import path

from console.api.recipes import building, sweeps, views

urlpatterns = [
    path("recipes/", views.Recipes.as_view(), name="recipes"),
    path("recipes/<str:recipe_id>/", views.RecipeDetail.as_view(), name="recipe"),
    path("recipes/<str:recipe_id>/qualify/", views.Qualify.as_view(), name="qualify"),
    path("recipes/<str:recipe_id>/versions/", building.Versions.as_view(), name="recipe-versions"),
    path("recipes/<str:recipe_id>/export/", building.ExportRecipe.as_view(), name="export-recipe"),
    path("sweeps/", sweeps.Sweeps.as_view(), name="sweeps"),
    path("sweeps/<uuid:sweep_id>/", sweeps.SweepDetail.as_view(), name="sweep"),
    path("sweeps/<uuid:sweep_id>/stop/", sweeps.StopSweep.as_view(), name="stop-sweep"),
]
