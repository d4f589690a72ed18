from typing import Any
from urllib.parse import urljoin

import requests


class Client(requests.Session):
    """Takes paths, and raises on a refusal, so that an error's time is never taken for a result."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = url
        self.trust_env = False

    def request(self, method: str, url: str, *args: Any, **options: Any) -> requests.Response:  # type: ignore[override]
        options.setdefault("timeout", 600)
        response = super().request(method, urljoin(self.url, url), *args, **options)
        if not response.ok:
            raise requests.HTTPError(f"{response.url} answered {response.status_code}: {response.text[:2000]}")
        return response
