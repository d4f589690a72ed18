"""The images and audio that tasks and transcripts name."""

from typing import Any

from django.http.response import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request

from console.api.base import ApiView
from console.downloads import media_response
from heldout.media import MEDIA_TYPES


class MediaFile(ApiView):
    @extend_schema(responses={(status, kind): OpenApiTypes.BINARY for status in (200, 206) for kind in MEDIA_TYPES})
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The image or sound that a part names by its `sha256`. One range of bytes may be asked for."""
        return media_response(self.member, path["sha256"], request.headers.get("Range", ""))
