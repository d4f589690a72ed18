from collections import Counter

import pytest
from django.conf import settings

import training  # noqa: F401 - before any test imports TRL, it keeps bitsandbytes from fetching code.
from runs.runtimes.processes import freeze_gc

pytest.register_assert_rewrite("tests.support")
pytest_plugins = [
    "tests.support.browser",
    "tests.support.isolation",
    "tests.support.live",
    "tests.support.docker_engine",
    "tests.support.own_servers",
    "tests.support.receiver",
    "tests.support.in_process",
    "tests.support.toy_environment",
]
# Begun last, one of these would keep a single process busy long after the others had finished.
LONGEST = tuple(
    f"tests/{folder}/"
    for folder in (
        "journeys",
        "operations",
        "deployment",
        "routes",
        "harnesses",
        "faults",
        "services",
        "client",
        "training",
    )
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with freeze_gc():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    # A parametrised test leaves its first cases in `make test`, so that what it checks is still checked there.
    cases = Counter()
    for item in items:
        if mark := item.get_closest_marker("slow"):
            cases[item.function] += 1
            if cases[item.function] <= mark.kwargs.get("but_first", 0):
                item.own_markers.remove(mark)
    # Meanwhile `-m` selects, and pytest-django sorts.
    yield
    items.sort(key=lambda item: [*map(item.nodeid.startswith, LONGEST), True].index(True))


def pytest_configure():
    if settings.SETTINGS_MODULE != "tests.settings":
        raise pytest.UsageError("Run with --ds=tests.settings, which keeps the tests away from your own data.")
