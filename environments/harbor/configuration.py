"""A task's task.toml: the settings that are used, and those that ask for what a sandbox does not have."""

import re
import tomllib
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from environments.harbor.task import Unsupported

MAX_SECONDS = 86_400
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


class _Section(BaseModel):
    timeout_sec: Annotated[float, Field(gt=0)] = 600
    env: dict[str, str] = {}
    user: str | int | None = None
    network_mode: str | None = None

    @property
    def seconds(self) -> float:
        return min(self.timeout_sec, MAX_SECONDS)

    @property
    def variables(self) -> dict[str, str]:
        return {name: _resolved(value) for name, value in self.env.items()}


class _Verifier(_Section):
    environment_mode: str | None = None
    environment: Any = None
    collect: Any = None


class _Environment(_Section):
    docker_image: str | None = None
    workdir: str | None = None
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: Any = None
    skills_dir: Any = None
    healthcheck: Any = None


class Configuration(BaseModel):
    agent: _Section = _Section()
    verifier: _Verifier = _Verifier()
    solution: _Section = _Section()
    environment: _Environment = _Environment()
    steps: Any = None

    def needs(self) -> Iterator[str]:
        environment, verifier = self.environment, self.verifier
        asked = {
            "several steps": self.steps,
            "an operating system other than Linux": environment.os.lower() != "linux",
            "a GPU or TPU": environment.gpus or environment.tpu,
            "MCP servers": environment.mcp_servers,
            "agent skills": environment.skills_dir,
            "a running service (a healthcheck)": environment.healthcheck,
            "a separate verifier": verifier.environment_mode == "separate" or verifier.environment or verifier.collect,
            "a user other than root": {self.agent.user, verifier.user} - {None, "root", 0, "0"},
            "allowed hosts": "allowlist" in (environment.network_mode, self.agent.network_mode, verifier.network_mode),
        }
        yield from (need for need, is_asked in asked.items() if is_asked)
        for value in (*environment.env.values(), *verifier.env.values(), *self.solution.env.values()):
            if (template := _TEMPLATE.fullmatch(value)) and template[2] is None:
                yield f"the host's variable {template[1]}"


def read_configuration(text: str) -> Configuration:
    try:
        return Configuration.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Unsupported(f"Its task.toml is not TOML: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise Unsupported(f"In its task.toml, {'.'.join(map(str, first['loc']))} is wrong: {first['msg']}.") from None


def _resolved(value: str) -> str:
    """A task gets a template's default, and never one of the worker's variables."""
    template = _TEMPLATE.fullmatch(value)
    return template[2] if template else value
