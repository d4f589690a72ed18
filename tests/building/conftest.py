import pytest

from tests.building.own import task_set_of
from tests.support.runs import make_worker


@pytest.fixture
def task_set(member):
    return task_set_of(member)


@pytest.fixture
def client(api, member, task_set):
    make_worker(folders=["tiny"])
    return api(member)
