"""`heldout doctor`'s examination. It starts nothing and repairs nothing. Import it once Django is loaded."""

from collections.abc import Iterator
from functools import partial

from console.operations.doctor import host, stores
from console.operations.doctor.findings import Finding, examine
from console.services.folder import DataFolder

_NEED_DATABASE = {
    "storage": stores.storage,
    "secret key": stores.secret_key,
    "workers": stores.workers,
    "lost runs": stores.lost_runs,
    "evidence": stores.evidence,
}


def findings_of(folder: DataFolder) -> Iterator[Finding]:
    yield examine("data folder", partial(host.data_folder, folder))
    yield (database := examine("database", partial(stores.database, folder)))
    for name, check in _NEED_DATABASE.items():
        yield (
            Finding(name, "skipped", "It needs the database.") if database.result == "failed" else examine(name, check)
        )
    yield examine("broker", host.broker)
    yield examine("web server", partial(host.web_server, folder))
    yield examine("address", host.public_address)
    yield examine("runtimes", host.runtimes)
    yield examine("training", host.training)
