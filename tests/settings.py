"""The console's own settings, cut off from the caller's data folder, database, broker and Docker engine.

The environment is set too, so that a process started by a test reaches the test's database.
"""

import atexit
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from urllib.parse import urlsplit

from console.services.folder import DataFolder, embedded_database_url

for _name in list(os.environ):
    if _name.startswith(("REDIS_URL", "DOCKER_", "HELDOUT_")) and not _name.startswith("HELDOUT_TEST_"):
        del os.environ[_name]

_folder = DataFolder(Path(tempfile.mkdtemp(prefix="heldout-tests-")).resolve())
_folder.prepare()
atexit.register(shutil.rmtree, _folder.path, ignore_errors=True)
_server = os.environ.get("HELDOUT_TEST_DATABASE_URL") or embedded_database_url(_folder)
_database_name = f"heldout_test_{uuid.uuid4().hex}"
os.environ.update(
    DATABASE_URL=urlsplit(_server)._replace(path=_database_name).geturl(),
    DJANGO_SETTINGS_MODULE="console.settings",
    # TRL reports each trainer that is made. A worker turns that off for its jobs, and the tests make some themselves.
    DO_NOT_TRACK="1",
    HELDOUT_DATA_DIR=str(_folder.path),
    HELDOUT_SECRET_KEY=uuid.uuid4().hex * 2,
)

from console.settings import *  # noqa: E402, F403
from console.settings import DATABASES  # noqa: E402

DATABASES["default"]["TEST"] = {"NAME": _database_name}
DATABASES["default"]["OPTIONS"]["connect_timeout"] = 30
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
