"""`mlflow server` with its defaults, on another database of the console's Postgres."""

import uuid
from typing import Any

import psycopg
import requests

from benchmarks.console.client import Client
from console.services.servers import Endpoint
from scripts.install_mlflow import HOME
from tests.support.commands import Foreground
from tests.support.stack import Stack

DATABASE = "mlflow"
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    # It would fetch the prices of models from the internet.
    "MLFLOW_MODEL_CATALOG_URI": "",
    # No case starts a background job, and the idle runners would take processor time from the server.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


class MlflowServer:
    def __init__(self, stack: Stack, console: psycopg.Connection[Any], processes: int) -> None:
        if not (HOME / "installed").exists():
            raise RuntimeError("MLflow is not installed. Run `python -m scripts.install_mlflow`.")
        console.execute(f"DROP DATABASE IF EXISTS {DATABASE} WITH (FORCE)")
        console.execute(f"CREATE DATABASE {DATABASE}")
        self.db: psycopg.Connection[Any] = psycopg.connect(console.info.dsn, dbname=DATABASE, autocommit=True)
        endpoint = Endpoint.free("127.0.0.1", 0)
        self.url = endpoint.url
        options = [
            f"--backend-store-uri=postgresql+psycopg2://{console.info.user}@/{DATABASE}",
            f"--artifacts-destination={stack.folder.with_name('mlflow-artifacts')}",
            f"--host={endpoint.host}",
            f"--port={endpoint.port}",
            f"--workers={processes}",
        ]
        # The stack ends every process that has its variables, and shows the logs of its commands.
        variables = {**stack.env, **_QUIET, "PGHOST": console.info.host, "PGPORT": str(console.info.port)}
        log = stack.folder.with_name("mlflow.log")
        server = Foreground("server", *options, env=variables, log=log, program=str(HOME / "bin" / "mlflow"))
        stack.commands.append(server)
        self.api = self.new_api()
        server.wait_for(lambda: server.output.count("Application startup complete") >= processes and self._is_up())

    def new_api(self) -> Client:
        """Its paths begin with `/api/2.0/mlflow/`, or any other of the server's prefixes."""
        return Client(self.url)

    def new_experiment(self) -> str:
        created = self.api.post("/api/2.0/mlflow/experiments/create", json={"name": uuid.uuid4().hex})
        return created.json()["experiment_id"]

    def new_run(self, experiment: str) -> str:
        created = self.api.post("/api/2.0/mlflow/runs/create", json={"experiment_id": experiment})
        return created.json()["run"]["info"]["run_id"]

    def _is_up(self) -> bool:
        try:
            return self.api.get("/health").ok
        except requests.ConnectionError:
            return False
