"""The operator's clusters, from the TOML file that HELDOUT_CLUSTERS names. Each has one type of GPU, at one price."""

import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from runs.protocol.vocabulary import Runtime

NAME_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,62}$"


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("must be an absolute path")
    return path


NodePath = Annotated[Path, AfterValidator(_absolute)]


class BaseCluster(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # A node of a run that asks for no GPU costs as much as one GPU.
    price_per_gpu_hour: Annotated[Decimal, Field(ge=0, lt=10**6, decimal_places=6)]
    # As the scheduler names it.
    gpu_type: str | None = None
    gpus_per_node: Annotated[int, Field(ge=0, le=64)] = 0
    gpu_memory_mb: Annotated[int, Field(ge=1)] | None = None
    # A run's share of a node, for each GPU that it has there. With none, it gets one share.
    cpus_per_gpu: Annotated[int, Field(ge=1)] = 4
    memory_mb_per_gpu: Annotated[int, Field(ge=1)] | None = None
    max_nodes: Annotated[int, Field(ge=1)] = 1
    # The longest job that the scheduler takes, such as a partition's MaxTime.
    max_job_hours: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    # The most jobs that Heldout has with the scheduler at once, waiting or running.
    max_jobs: Annotated[int, Field(ge=1)] = 200
    # Holds runs' folders and caches. All nodes see it, and it outlives a job.
    folder: NodePath
    # Where nodes reach the console. Without it they report through `folder`, which the worker must then see too.
    console_url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    # On the nodes, with the same Heldout as the worker. By default it has the worker's own path.
    python: str | None = None
    # For Heldout's process on each node, which passes on to a job what a worker would.
    env: dict[str, str] = {}
    runtimes: list[Literal[Runtime.PROCESS, Runtime.BUBBLEWRAP]] = [Runtime.PROCESS]
    # The read-only folders that runs may take as inputs, by name.
    input_folders: dict[str, NodePath] = {}

    @property
    def isolates_jobs(self) -> bool:
        """Whether the scheduler keeps a plain process from other teams' files, so that any member may run one."""
        return False


class SlurmCluster(BaseCluster):
    scheduler: Literal["slurm"]
    partition: str | None = None
    # More for sbatch, such as `--account=lab`.
    options: list[Annotated[str, Field(pattern=r"^--\S")]] = []
    # Lines of shell that come before the job, such as `module load cuda`.
    setup: str = ""


class KubernetesCluster(BaseCluster):
    scheduler: Literal["kubernetes"]
    # There is no default, so that no cluster gets jobs merely because the worker's user can reach it.
    kubeconfig: NodePath
    context: str | None = None
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")]
    console_url: Annotated[str, Field(pattern=r"^https?://\S+$")]
    image: Annotated[str, Field(min_length=1)]
    # A ReadWriteMany claim, whose root is `folder`.
    volume_claim: Annotated[str, Field(min_length=1)]
    gpu_resource: str = "nvidia.com/gpu"
    # The nodes' label whose value is `gpu_type`.
    gpu_label: str = "nvidia.com/gpu.product"
    # What a pod with GPUs needs besides, such as an RDMA device.
    resources: dict[str, str] = {}
    # The most that a pod may take from getting its node to starting, which is mostly the pull of its image.
    start_seconds: Annotated[int, Field(ge=4)] = 1200
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    # More for each pod's spec, such as `tolerations` or `priorityClassName`.
    pod: dict[str, Any] = {}

    @property
    def isolates_jobs(self) -> bool:
        return True

    @model_validator(mode="after")
    def _inputs_are_on_the_volume(self) -> Self:
        for name, path in self.input_folders.items():
            if self.folder not in path.parents or ".." in path.parts:
                raise ValueError(f"the input folder {name} must be inside {self.folder}, which is all that pods mount")
        return self


Cluster = Annotated[SlurmCluster | KubernetesCluster, Field(discriminator="scheduler")]
_FILE = TypeAdapter(dict[Annotated[str, Field(pattern=NAME_PATTERN)], Cluster])


class BadClusters(Exception):
    """The message names the file and the cause."""


def read_clusters(path: Path) -> dict[str, Cluster]:
    """Each table is a cluster, and the table's name is the cluster's."""
    try:
        return _FILE.validate_python(tomllib.loads(path.read_text("utf-8-sig")))
    except OSError as error:
        raise BadClusters(f"{path} cannot be read: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise BadClusters(f"{path} is not TOML in UTF-8: {error}.") from None
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise BadClusters(f"{path}: {'; '.join(problems)}.") from None
