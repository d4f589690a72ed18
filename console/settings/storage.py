import os
import re
from typing import Any

from django.core.exceptions import ImproperlyConfigured

_NAMES = ("BUCKET", "ENDPOINT", "REGION", "ACCESS_KEY", "SECRET_KEY", "CREDENTIALS")
_given = {name: value for name in _NAMES if (value := os.environ.get(f"HELDOUT_S3_{name}", "").strip())}


def _s3_options() -> dict[str, Any]:
    place = re.fullmatch(r"([\w.-]{3,255})(?:/([\w/-]*))?", _given.get("BUCKET", ""), re.ASCII)
    if not place:
        raise ImproperlyConfigured("HELDOUT_S3_BUCKET must be a bucket's name, or NAME/PREFIX.")
    if "ENDPOINT" in _given and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", _given["ENDPOINT"]):
        raise ImproperlyConfigured("HELDOUT_S3_ENDPOINT must look like https://HOST:PORT.")
    access = (_given.get("CREDENTIALS"), "ACCESS_KEY" in _given, "SECRET_KEY" in _given)
    # Left without keys, the library would look for some, and ask the instance metadata address.
    if access not in ((None, True, True), ("aws", False, False)):
        raise ImproperlyConfigured(
            "Set HELDOUT_S3_ACCESS_KEY and HELDOUT_S3_SECRET_KEY, or else HELDOUT_S3_CREDENTIALS=aws."
        )
    return {
        "bucket_name": place[1],
        "location": (place[2] or "").strip("/"),
        "endpoint_url": _given.get("ENDPOINT"),
        "region_name": _given.get("REGION", "us-east-1"),
        "access_key": _given.get("ACCESS_KEY"),
        "secret_key": _given.get("SECRET_KEY"),
    }


S3_BUCKET = _given.get("BUCKET", "").strip("/")
STORAGES = {
    "default": (
        {"BACKEND": "console.s3.bucket.Bucket", "OPTIONS": _s3_options()}
        if _given
        else {"BACKEND": "console.storage_folder.StorageFolder"}
    ),
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
