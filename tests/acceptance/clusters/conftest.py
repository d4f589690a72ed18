"""A console with one cluster. Every test that asks for `site` runs on each kind of cluster."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomlkit

from console.services.servers import Endpoint
from tests.acceptance.clusters.kubernetes_cluster import KubernetesCluster
from tests.acceptance.clusters.slurm_cluster import SlurmCluster
from tests.support.jobs import processes_of
from tests.support.stack import Stack
from tests.support.waiting import wait_until

NAME = "lab"
# The scheduler, and whether its nodes can reach the console.
KINDS = {"slurm": (SlurmCluster, True), "slurm-files": (SlurmCluster, False), "kubernetes": (KubernetesCluster, True)}


@dataclass
class Site:
    stack: Stack
    cluster: SlurmCluster | KubernetesCluster
    reaches_console: bool

    @property
    def api(self):
        return self.stack.api

    def launch(self, **body):
        return self.api.launch(cluster=NAME, **body)

    def job_of(self, run):
        query = "SELECT job_id FROM runs_clusterjob WHERE run_id = %s AND job_id IS NOT NULL"
        return wait_until(lambda: self.stack.sql(query, run["id"]), what="the run's job")[0][0]

    def ended(self, run, timeout=300):
        """The run once it is concluded, and nothing of it is left on the cluster."""
        run = self.api.wait(run, lambda now: now["concluded_at"], timeout)
        assert run["released_at"]
        assert processes_of(run) == []
        return run

    def assert_clean(self):
        def left():
            return [*self.cluster.leftovers(), *self.cluster.shared.glob("runs/*/*")]

        wait_until(lambda: not left(), what=lambda: f"the cluster to be rid of {left()}")


@contextmanager
def open_site(consoles, kind, env=None, **more):
    scheduler, reaches_console = KINDS[kind]
    with tempfile.TemporaryDirectory(prefix="heldout-") as folder, scheduler(Path(folder)) as cluster:
        url, file = f"http://127.0.0.1:{Endpoint.free('127.0.0.1', 0).port}", Path(folder, "clusters.toml")
        definition = cluster.definition | more | ({"console_url": cluster.reach(url)} if reaches_console else {})
        if kind == "kubernetes":
            definition["input_folders"] = cluster.copies_of(more.get("input_folders", {}))
        file.write_text(tomlkit.dumps({NAME: definition}))
        settings = {"HELDOUT_CLUSTERS": str(file), "HELDOUT_LEASE_SECONDS": "12"}
        stack = consoles.make(env=settings | cluster.worker_env | (env or {}))
        stack.url = url
        try:
            stack.start()
            online = "SELECT 1 FROM runs_worker WHERE name = %s AND heartbeat_at IS NOT NULL"
            wait_until(lambda: stack.sql(online, NAME), what=stack.logs)
            yield Site(stack, cluster, reaches_console)
        finally:
            consoles.destroy(stack)


@contextmanager
def tidied(site):
    """Whatever a test broke or left running is put right for the next."""
    yield site
    for run in site.api.rows("runs/"):
        site.api.stop(run)
    site.cluster.restore()


@pytest.fixture(scope="module", params=KINDS)
def shared_site(request, consoles):
    with open_site(consoles, request.param) as site:
        yield site


@pytest.fixture
def site(shared_site):
    with tidied(shared_site):
        yield shared_site
