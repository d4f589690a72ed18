"""A console on the operator's own Postgres and Redis, with its worker started apart."""

import pytest
import redis

from console.services.folder import Addresses, DataFolder, ServiceError
from console.services.servers import check_broker
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_database_url_and_redis_url_replace_the_embedded_servers(database_url, redis_url, new_stack):
    stack = new_stack("--no-worker", fresh=True, env={"DATABASE_URL": database_url, "REDIS_URL": redis_url}).start()
    assert [stack.pid(part) for part in ("postgres", "redis", "worker")] == [None, None, None]
    assert not (stack.folder / "postgres").exists()
    run = stack.api.launch(command=["echo", "elsewhere"])
    assert run["waiting_for"] == "Waiting for a worker to come online."

    # The data folder is all that another command needs.
    worker = stack.start_worker("--price-per-hour", "2.50", "--slots", 3, env={"DATABASE_URL": "", "REDIS_URL": ""})
    assert stack.api.wait(run)["status"] == "succeeded"
    [row] = stack.api.rows("workers/")
    assert (row["name"], float(row["price_per_hour"]), row["slots"]) == (worker.name, 2.5, 3)
    with redis.Redis.from_url(redis_url) as broker:
        wait_until(lambda: broker.keys("_kombu.binding.*"), what="the worker's queue in Redis")

    worker.ctrl_c()
    assert worker.wait(180) == 0
    assert stack.stop() == 0
    assert stack.processes() == []


def test_rediss_checks_the_certificate_and_the_name(tls_redis, settings):
    port, certificate = tls_redis

    def connect(url):
        settings.CELERY_BROKER_URL = Addresses(redis_url=url).broker(DataFolder.locate())
        settings.CELERY_BROKER_TRANSPORT_OPTIONS = {}
        check_broker()

    connect(f"rediss://localhost:{port}/0?ssl_ca_certs={certificate}")
    connect(f"rediss://localhost:{port}/0?ssl_cert_reqs=none")
    for url in (f"localhost:{port}/0", f"localhost:{port}", f"127.0.0.1:{port}/0?ssl_ca_certs={certificate}"):
        with pytest.raises(ServiceError, match="certificate verify failed"):
            connect(f"rediss://{url}")
