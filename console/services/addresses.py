"""Where a console's parts are. `heldout up` records this, so that other commands need only the data folder."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from urllib.parse import parse_qs, quote, urlsplit

from console.services.folder import DataFolder

FILE = "addresses.json"
FILESYSTEM_BROKER = "filesystem://"
POSTGRES_ROLE = "heldout"
POSTGRES_PORT = 5432


@dataclass(frozen=True)
class Addresses:
    # None means the embedded server, whose socket moves with the folder.
    database_url: str | None = None
    redis_url: str | None = None
    embedded_redis: bool = False
    public_url: str = "http://127.0.0.1:8000"

    @classmethod
    def of(cls, folder: DataFolder) -> "Addresses":
        recorded = cls(**json.loads(folder.read(FILE) or "{}"))
        return cls(
            database_url=os.environ.get("DATABASE_URL") or recorded.database_url,
            redis_url=os.environ.get("REDIS_URL") or recorded.redis_url,
            embedded_redis=recorded.embedded_redis,
            public_url=(os.environ.get("HELDOUT_PUBLIC_URL") or recorded.public_url).rstrip("/"),
        )

    @contextlib.contextmanager
    def on_trial(self, folder: DataFolder) -> Iterator[None]:
        """Records them, but puts the earlier ones back on a failure: a mistyped URL must not mislead later commands."""
        earlier = folder.read(FILE) or "{}"
        folder.write(FILE, json.dumps(asdict(self)))
        try:
            yield
        except BaseException:
            folder.write(FILE, earlier)
            raise

    def database(self, folder: DataFolder) -> str:
        return self.database_url or embedded_database_url(folder)

    def broker(self, folder: DataFolder) -> str:
        if self.redis_url:
            return _with_certificate_check(self.redis_url)
        return f"redis+socket://{folder.sockets}/redis" if self.embedded_redis else FILESYSTEM_BROKER


def _with_certificate_check(url: str) -> str:
    """Celery's library checks no certificate unless the address asks it to."""
    parts = urlsplit(url)
    if parts.scheme != "rediss" or "ssl_cert_reqs" in parse_qs(parts.query):
        return url
    return parts._replace(query="&".join(filter(None, (parts.query, "ssl_cert_reqs=required")))).geturl()


def embedded_database_url(folder: DataFolder) -> str:
    return f"postgres://{POSTGRES_ROLE}@{quote(str(folder.sockets / 'postgres'), safe='')}:{POSTGRES_PORT}/postgres"
