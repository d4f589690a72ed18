"""Keeps a test's result from depending on which tests ran before it in its process."""

import decimal

import pytest
from hypothesis.internal.conjecture import providers


@pytest.fixture(autouse=True)
def own_decimal_context():
    """A family of Reasoning Gym lowers the thread's precision, which the product confines to the host process."""
    with decimal.localcontext(decimal.DefaultContext):
        yield


@pytest.fixture(autouse=True, scope="session")
def seeded_examples():
    """Hypothesis also draws the literals of whichever modules are imported, so a seed alone fixes no example."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield
