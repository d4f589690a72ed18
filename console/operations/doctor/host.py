"""Checks of this machine, which need no database."""

import json
import os
import shutil
import stat
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from django.conf import settings
from django.core import checks

from console.operations.doctor.findings import Concern
from console.services.access import CONNECTION_FILE
from console.services.addresses import FILESYSTEM_BROKER
from console.services.broker import check_broker
from console.services.errors import ServiceError
from console.services.folder import DataFolder
from recipes.runtime import REQUIRED_LIBRARIES, library_versions
from runs.protocol.vocabulary import Runtime
from runs.runtimes.bubblewrap import bwrap
from runs.runtimes.gpus import find_gpus
from runs.runtimes.processes import pid_namespace
from runs.runtimes.registry import available_runtimes

LOW_DISK_GIB = 5
ASK_TORCH = "from recipes.training.hardware import gpu_fault; print(gpu_fault())"


def data_folder(folder: DataFolder) -> str:
    if not folder.path.exists():
        raise Concern(f"{folder.path} does not exist yet; the first start on this host makes it.")
    free = shutil.disk_usage(folder.path).free / 2**30
    key = folder.path / "secret_key"
    if key.exists() and folder.path.stat().st_mode & stat.S_IXOTH and key.stat().st_mode & stat.S_IROTH:
        raise ServiceError(f"Every user of this machine can read {key}; run `chmod 600` on it.")
    if free < LOW_DISK_GIB:
        raise Concern(f"Only {free:.1f} GiB are free in {folder.path}.")
    return f"{free:.0f} GiB are free in {folder.path}."


def broker() -> str:
    if settings.CELERY_BROKER_URL == FILESYSTEM_BROKER:
        return "Wake-ups go through files, which only workers on this host can see."
    check_broker()
    return "Redis answers."


def web_server(folder: DataFolder) -> str:
    if not (recorded := folder.read(CONNECTION_FILE)):
        return "None has been started on this data folder."
    url = json.loads(recorded)["url"]
    try:
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as server:
            server.request("GET", "/readyz")
            status = server.getresponse().status
    except (OSError, HTTPException):
        raise ServiceError(f"Nothing answers at {url}; start it with `heldout up`.") from None
    if status != 200:
        raise ServiceError(f"{url}/readyz answers {status}; see {folder.log('web')}.")
    return f"It is ready at {url}."


def public_address() -> str:
    public = urlsplit(settings.PUBLIC_URL)
    if public.scheme == "https":
        found = checks.run_checks(tags=[checks.Tags.security], include_deployment_checks=True)
        if issues := [f"{issue.id}: {issue.msg}" for issue in found if not issue.is_silenced()]:
            raise Concern(" ".join(issues))
    elif public.hostname not in ("127.0.0.1", "::1", "localhost"):
        raise Concern(f"{settings.PUBLIC_URL} carries passwords and tokens unencrypted; put a TLS proxy in front.")
    return f"Links begin with {settings.PUBLIC_URL}."


def runtimes() -> str:
    offered = available_runtimes()
    if offered == [Runtime.PROCESS]:
        remedy = "install bubblewrap"
        if bwrap():
            remedy = "bubblewrap cannot make namespaces here, as in most containers, so use a host that allows them"
        raise Concern(f"A worker here has no sandbox for members' code; {remedy}, or set DOCKER_HOST.")
    if not pid_namespace():
        raise Concern("`unshare` cannot make a PID namespace here, so a job's daemons could outlive a killed worker.")
    return f"A worker here offers {', '.join(offered)}."


def training() -> str:
    versions = library_versions()
    if missing := [name for name in REQUIRED_LIBRARIES if name not in versions]:
        raise Concern(f"A worker here cannot run recipes without {', '.join(missing)}; install the `train` extra.")
    gpus = find_gpus()
    if gpus and (fault := _gpu_fault()):
        raise ServiceError(f"Recipes would fail here. {fault}")
    return f"torch {versions['torch']}, on {', '.join(gpu['name'] for gpu in gpus) or 'the CPU'}."


def _gpu_fault() -> str:
    """In a process of its own, as a job would find it: a bad driver can crash whatever loads it."""
    asked = subprocess.run([sys.executable, "-P", "-c", ASK_TORCH], capture_output=True, text=True, timeout=300)
    if asked.returncode:
        return f"Loading torch ended with status {asked.returncode}. {asked.stderr.strip().rpartition(os.linesep)[2]}"
    return asked.stdout.strip()
