"""The connection file and the sign-in links that commands hand out. Import it once Django is loaded."""

import json
from urllib.parse import urlencode

from django.conf import settings
from django.urls import reverse

from console.services.folder import DataFolder
from teams.actions.credentials import create_sign_in_key, create_token, find_token
from teams.models import Membership

CONNECTION_FILE = "connection.json"


def write_connection(folder: DataFolder, url: str, owner: Membership) -> str:
    """Returns the token, which stays the same from start to start while it is valid."""
    try:
        token = str(json.loads(folder.read(CONNECTION_FILE) or "")["token"])
    except (ValueError, KeyError, TypeError):
        token = ""
    stored = find_token(token)
    if stored is None or stored.membership != owner or stored.expires_at:
        # Whoever can read this file can read the secret key beside it, so an expiry would protect nothing.
        _, token = create_token(owner, CONNECTION_FILE, days=None)
    folder.write(CONNECTION_FILE, json.dumps({"url": url, "token": token}, indent=2) + "\n")
    return token


def sign_in_link(member: Membership, landing: str | None = None) -> str:
    link = settings.PUBLIC_URL + reverse("sign-in-link", args=[create_sign_in_key(member)])
    return f"{link}?{urlencode({'next': landing}, safe='/')}" if landing else link
