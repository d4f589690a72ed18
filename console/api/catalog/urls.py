from django.urls import path

from console.api.catalog import drafts, environments, plays

urlpatterns = [
    path("environments/", environments.Environments.as_view(), name="environments"),
    path("environments/<str:entry_id>/", environments.EnvironmentDetail.as_view(), name="environment"),
    path("environments/<str:entry_id>/saved/", environments.Saved.as_view(), name="saved-environment"),
    path("plays/", plays.Plays.as_view(), name="plays"),
    path("plays/<uuid:play_id>/", plays.PlayDetail.as_view(), name="play"),
    path("plays/<uuid:play_id>/moves/", plays.Moves.as_view(), name="play-moves"),
    path("drafts/", drafts.Drafts.as_view(), name="drafts"),
    path("drafts/import/", drafts.Import.as_view(), name="import-draft"),
    path("drafts/<uuid:draft_id>/", drafts.DraftDetail.as_view(), name="draft"),
    path("drafts/<uuid:draft_id>/review/", drafts.Review.as_view(), name="draft-review"),
    path("drafts/<uuid:draft_id>/launch/", drafts.Launch.as_view(), name="launch-draft"),
    path("drafts/<uuid:draft_id>/export/", drafts.Export.as_view(), name="export-draft"),
]
