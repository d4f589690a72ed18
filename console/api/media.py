"""The images and audio that tasks and transcripts name."""

from typing import Any

from django.http.response import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request

from console.api.base import BINARY_RESPONSE, ApiView
from console.downloads import media_response


class MediaFile(ApiView):
    @extend_schema(responses=BINARY_RESPONSE)
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The image or sound that a part names by its `sha256`."""
        return media_response(self.member, path["sha256"], request.headers.get("Range", ""))
