from django.urls import path

from console.web.catalog import drafts, editor, environments, plays

urlpatterns = [
    path("catalog/", environments.catalog, name="catalog"),
    path("catalog/<str:entry_id>/", environments.environment, name="environment"),
    path("catalog/<str:entry_id>/save/", environments.save_environment, name="save-environment"),
    path("try/", plays.try_it, name="try-it"),
    path("try/<uuid:play_id>/", plays.play_page, name="play"),
    path("try/<uuid:play_id>/leave/", plays.leave, name="leave-play"),
    path("drafts/", drafts.drafts, name="drafts"),
    path("drafts/import/", drafts.import_file, name="import-draft"),
    path("drafts/<uuid:draft_id>/", editor.editor, name="draft"),
    path("drafts/<uuid:draft_id>/review/", drafts.review_step, name="draft-review"),
    path("drafts/<uuid:draft_id>/launch/", drafts.launch, name="launch-draft"),
    path("drafts/<uuid:draft_id>/export/", drafts.export, name="export-draft"),
    path("drafts/<uuid:draft_id>/delete/", drafts.delete, name="delete-draft"),
]
