from django.urls import path

from console.web.building import grader_checks, views

urlpatterns = [
    path("recipes/new/", views.new_recipe, name="new-recipe"),
    path("recipes/new/import/", views.import_recipe, name="import-recipe"),
    path("grader-checks/", grader_checks.new_check, name="new-grader-check"),
    path("grader-checks/<uuid:check_id>/", grader_checks.check_results, name="grader-check"),
    path("recipes/<str:recipe_id>/export/", views.export_recipe, name="export-recipe"),
    path("recipes/<str:recipe_id>/remove/", views.remove, name="remove-recipe"),
]
