"""What a cluster's nodes must have in common with its worker, since qualifications and evidence name the worker's."""

import socket

from recipes.runtime import library_versions, source_digest
from runs.runtimes.folder import JobError

# Of a cluster: `software_versions`, as JSON.
SOFTWARE_LABEL = "software"


def software_versions() -> dict[str, str]:
    return library_versions() | {"Heldout's source": source_digest()[:12]}


def require_software(wanted: dict[str, str]) -> None:
    found = software_versions()
    differences = [
        f"{name} is {found.get(name, 'missing')} there and {wanted.get(name, 'missing')} on the worker"
        for name in sorted(found.keys() | wanted.keys())
        if found.get(name) != wanted.get(name)
    ]
    if differences:
        raise JobError(f"{socket.gethostname()} must have the worker's software, but {'; '.join(differences)}.")
