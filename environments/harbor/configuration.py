"""The part of a task.toml that is read without Harbor: what the agent meets, and what bubblewrap needs to know."""

import re
import tomllib
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from environments.harbor.network import ANY_HOST
from environments.harbor.task import Unsupported

MAX_SECONDS = 86_400
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


class Section(BaseModel):
    timeout_sec: Annotated[float, Field(gt=0)] = 600
    env: dict[str, str] = {}
    user: str | int | None = None
    network_mode: str | None = None
    allowed_hosts: list[str] = []

    @property
    def seconds(self) -> float:
        return min(self.timeout_sec, MAX_SECONDS)

    @property
    def variables(self) -> dict[str, str]:
        """With each template's default, and never one of the worker's variables."""
        templates = {name: _TEMPLATE.fullmatch(value) for name, value in self.env.items()}
        return self.env | {name: template[2] or "" for name, template in templates.items() if template}

    @property
    def hosts(self) -> list[str] | None:
        """None if it leaves the network as the environment has it."""
        modes = {None: None, "public": [ANY_HOST], "allowlist": self.allowed_hosts}
        return modes.get(self.network_mode, [])

    def under(self, step: "Section") -> Self:
        changes = {name: getattr(step, name) for name in step.model_fields_set}
        return self.model_copy(update=changes | {"env": self.env | step.env})


class _Environment(Section):
    docker_image: str | None = None
    workdir: str | None = None
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: list[dict[str, Any]] = []
    skills_dir: str | None = None
    healthcheck: Any = None
    allow_internet: bool = True

    @property
    def hosts(self) -> list[str] | None:
        return super().hosts if self.network_mode else [ANY_HOST] * self.allow_internet


class _Verifier(Section):
    environment_mode: str | None = None
    environment: _Environment | None = None
    collect: Any = None


class StepTable(BaseModel):
    name: str
    agent: Section = Section()
    verifier: _Verifier = _Verifier()
    min_reward: float | dict[str, float] = {}
    healthcheck: dict[str, Any] = {}


class Configuration(BaseModel):
    agent: Section = Section()
    verifier: _Verifier = _Verifier()
    solution: Section = Section()
    environment: _Environment = _Environment()
    steps: list[StepTable] = []
    multi_step_reward_strategy: str | None = None

    @property
    def verifiers(self) -> list[_Verifier]:
        return [self.verifier, *(step.verifier for step in self.steps)]

    @property
    def environments(self) -> list[_Environment]:
        return [self.environment, *(each.environment for each in self.verifiers if each.environment)]

    @property
    def sections(self) -> list[Section]:
        return [*self.environments, *self.verifiers, self.agent, *(step.agent for step in self.steps), self.solution]

    @property
    def declares_network(self) -> bool:
        return any(section.hosts for section in self.sections)

    def needs(self) -> Iterator[str]:
        """What it asks for that bubblewrap lacks."""
        asked = {
            "MCP servers that keep running": any(
                each.get("transport") != "stdio" for each in self.environment.mcp_servers
            ),
            "a running service (a healthcheck)": self.environment.healthcheck,
            "a separate verifier": any(
                each.environment_mode == "separate" or each.environment or each.collect for each in self.verifiers
            ),
            "a user other than root": {section.user for section in self.sections} - {None, "root", 0, "0"},
        }
        yield from (need for need, is_asked in asked.items() if is_asked)
        for value in (value for section in self.sections for value in section.env.values()):
            if (template := _TEMPLATE.fullmatch(value)) and template[2] is None:
                yield f"the secret {template[1]}"


def read_configuration(text: str) -> Configuration:
    try:
        configuration = Configuration.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Unsupported(f"Its task.toml is not TOML: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise Unsupported(f"In its task.toml, {'.'.join(map(str, first['loc']))} is wrong: {first['msg']}.") from None
    if any(each.os.lower() != "linux" or each.gpus or each.tpu for each in configuration.environments):
        raise Unsupported("It needs what no sandbox here has: an operating system other than Linux, a GPU or a TPU.")
    return configuration
