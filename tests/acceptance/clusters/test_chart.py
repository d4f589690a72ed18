"""The Helm chart, installed by real Helm in the tests' own Kubernetes, where stand-in nodes run its pods."""

import contextlib
from uuid import uuid4

import psycopg
import pytest
import yaml

from console.services.folder import POSTGRES_ROLE, DataFolder
from console.services.postgres import Postgres
from console.services.servers import Endpoint
from console.services.supervision import ServiceManager
from runs.runtimes.clusters import definition
from runs.runtimes.clusters.registry import scheduler_of
from runs.runtimes.clusters.scheduler import Submission
from tests.acceptance.clusters.kubernetes_cluster import CHART_VALUES, POLICIES, KubernetesCluster
from tests.support.jobs import outputs_of
from tests.support.live_api import LiveApi
from tests.support.waiting import wait_until

CONSOLE = "/api/v1/namespaces/console"


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with KubernetesCluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.add_namespace("console")
        yield cluster


class PostgresOnLoopback(Postgres):
    """No pod can reach the embedded one's socket."""

    def __init__(self, folder):
        super().__init__(folder)
        self.port = Endpoint.free("127.0.0.1", 0).port
        self.url = f"postgres://{POSTGRES_ROLE}@127.0.0.1:{self.port}/postgres"

    def spawn(self, command, **options):
        listening = ["--listen_addresses=127.0.0.1", f"--port={self.port}"] if command[0].name == "postgres" else []
        return super().spawn([*command, *listening], **options)

    def is_ready(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url, connect_timeout=3):
            return True
        return False


@pytest.fixture
def postgres_url(tmp_path):
    (folder := DataFolder(tmp_path / "database")).prepare()
    with ServiceManager(folder) as services:
        services.start(postgres := PostgresOnLoopback(folder))
        services.wait_until_ready()
        yield postgres.url


def ready_pod(kubernetes, component, other_than=None):
    def find():
        pods = (pod for node in kubernetes.nodes for pod in list(node.pods.values()) if pod is not other_than)
        return next((pod for pod in pods if pod.is_ready and pod.containers[0]["name"] == component), None)

    return wait_until(find, 300, kubernetes.logs)


def test_the_installed_console_submits_a_run_that_outlasts_an_upgrade(kubernetes, postgres_url, redis_url):
    secret = {"DATABASE_URL": postgres_url, "REDIS_URL": redis_url, "HELDOUT_SECRET_KEY": "k" * 50}
    kubernetes.post(f"{CONSOLE}/secrets", {"metadata": {"name": "heldout"}, "stringData": secret})
    kubernetes.add_volume(kubernetes.folder / "storage", claimed_in="console")
    kubernetes.add_volume(kubernetes.folder / "worker", "ReadWriteOnce")
    port = Endpoint.free("127.0.0.1", 0).port
    url = f"http://127.0.0.1:{port}"
    cluster = {key: value for key, value in kubernetes.definition.items() if key not in ("kubeconfig", "folder")}
    # Nothing here resolves a Service's name, so the API server and the console are given by address.
    values = CHART_VALUES | {
        "publicUrl": f"http://localhost:{port}",
        "apiServer": kubernetes.url,
        "clusters": {"own": cluster | {"console_url": url, "gpus_per_node": 2, "pod": {"priority": 0}}},
        "web": {"address": "127.0.0.1", "port": port},
        "env": {"HELDOUT_WEB_PROCESSES": "1"},
        "ingress": {"enabled": True, "className": "nginx", "tlsSecret": "certificate"},
    }
    installed = kubernetes.helm("install", "--namespace=console", "lab", values=values)
    assert installed.returncode == 0, installed.stderr
    web, worker = ready_pod(kubernetes, "web"), ready_pod(kubernetes, "worker")
    added = web.execute(*installed.stdout.rpartition(" -- ")[2].split())
    assert "/sign-in/" in added.stdout, added.stderr
    api = LiveApi(url, added.stdout.split()[-1])

    wait_until(lambda: any(each["online"] for each in api.rows("clusters/")), what=kubernetes.logs)
    script = "echo started; env | grep -c DATABASE_URL; until [ -e go ]; do sleep 0.1; done; touch rank-$NODE_RANK"
    run = api.launch(command=script, cluster="own", nodes=2, gpus=1, outputs=["rank-*"], spending_limit="5")
    api.wait_for_log(run, "started")
    [_, listed] = web.execute("heldout", "clusters").stdout.splitlines()
    assert listed.split()[:3] == ["own", "kubernetes", "online"] and listed.split()[-3:] == ["1", "2", "0"]

    values["env"] |= {"HELDOUT_LOG_FORMAT": "json"}
    upgraded = kubernetes.helm("upgrade", "--namespace=console", "lab", values=values)
    assert upgraded.returncode == 0, upgraded.stderr
    ready_pod(kubernetes, "web", other_than=web), ready_pod(kubernetes, "worker", other_than=worker)
    [work] = kubernetes.shared.glob("**/node-0/work")
    (work / "go").touch()
    run = api.wait(run)
    assert run["status"] == "succeeded", (run, kubernetes.logs())
    assert sorted(outputs_of(api, run)) == ["rank-0", "rank-1"] and "0" in api.log(run).split()
    wait_until(lambda: not kubernetes.leftovers(), what=kubernetes.leftovers)

    assert kubernetes.helm("uninstall", "--namespace=console", "lab").returncode == 0
    wait_until(lambda: not kubernetes.get(f"{CONSOLE}/pods")["items"], what=kubernetes.logs)


def test_the_api_server_takes_the_charts_network_policy_and_each_runs(kubernetes):
    cluster = {key: value for key, value in kubernetes.definition.items() if key != "kubeconfig"}
    mirror = {"to": [{"ipBlock": {"cidr": "10.1.2.3/32"}}]}
    network = {"closed": ["203.0.113.0/24", "2001:db8::/32"], "extraEgress": [mirror]}
    values = CHART_VALUES | {"clusters": {"own": cluster}, "networkPolicy": network}
    rendered = kubernetes.helm("template", "--show-only=templates/network.yaml", "lab", values=values)
    assert rendered.returncode == 0, rendered.stderr
    kubernetes.post(f"{POLICIES}?dryRun=All&fieldValidation=Strict", policy := yaml.safe_load(rendered.stdout))
    *_, outside, extra = policy["spec"]["egress"]
    assert {"10.0.0.0/8", "169.254.0.0/16", "203.0.113.0/24"} <= set(outside["to"][0]["ipBlock"]["except"])
    assert extra == mirror

    own = definition.KubernetesCluster(**kubernetes.definition, console_url="http://127.0.0.1:9")
    scheduler, run_id = scheduler_of("own", own), uuid4()
    # No node has this many GPUs, so nothing starts.
    shape = {"nodes": 2, "gpus": 99, "cpus": 1, "memory_mb": None, "seconds": 60, "grace_seconds": 1}
    folders = [str(kubernetes.shared / "run")]
    job_id = scheduler.submit(Submission(f"heldout-{run_id}", run_id, ["true"], {}, "token", folders=folders, **shape))
    made = kubernetes.get(f"{POLICIES}/{job_id}")
    assert made["spec"]["ingress"] == [{"from": [{"podSelector": {"matchLabels": {"heldout/run": str(run_id)}}}]}]
    assert made["metadata"]["ownerReferences"][0]["name"] == job_id
    scheduler.forget(job_id)
    wait_until(lambda: not kubernetes.leftovers(), what=kubernetes.leftovers)


def test_a_bucket_takes_the_place_of_the_shared_claim(kubernetes):
    values = CHART_VALUES | {
        "storage": {"bucket": "files/lab"},
        "images": CHART_VALUES["images"] | {"pullSecrets": ["a"]},
    }
    assert kubernetes.helm("lint", "--strict", values=values).returncode == 0
    rendered = kubernetes.helm("template", "lab", values=values).stdout
    assert "claimName" not in rendered
    settings = next(part for part in yaml.safe_load_all(rendered) if part["metadata"]["name"] == "lab-settings")
    assert settings["data"]["HELDOUT_S3_BUCKET"] == "files/lab"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"storage": {}}, "Set either storage.bucket or storage.existingClaim"),
        ({"publicUrl": "heldout.example.org"}, "publicUrl"),
        ({"existingSecret": ""}, "existingSecret"),
        ({"clusters": {"own": {"namespace": "training"}}}, "volume_claim"),
        ({"cluster": {}}, "cluster"),
    ],
)
def test_missing_and_mistyped_values_are_named(kubernetes, change, cause):
    refused = kubernetes.helm("template", "lab", values=CHART_VALUES | change)
    assert refused.returncode == 1 and cause in refused.stderr
