"""NeMo Gym's own agent and resources servers, on the sandbox's loopback, with Heldout in place of the model server."""

import asyncio
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from uuid import uuid4

import aiohttp
from aiohttp import web
from nemo_gym import _resolve_under_cwd_or_install as resolve_path
from nemo_gym.config_types import ConfigError
from nemo_gym.global_config import (
    NEMO_GYM_CONFIG_DICT_ENV_VAR_NAME,
    NEMO_GYM_CONFIG_PATH_ENV_VAR_NAME,
    GlobalConfigDictParser,
    GlobalConfigDictParserConfig,
)
from nemo_gym.openai_utils import NeMoGymChatCompletion, NeMoGymResponseCreateParamsNonStreaming
from nemo_gym.responses_converter import ResponsesConverter
from nemo_gym.server_utils import SimpleServer
from omegaconf import OmegaConf

from environments.adapters.model_calls import LoopEpisode, NoMoreTurns, begin, completion_of
from environments.adapters.nemo_gym import NemoGymOptions
from environments.episodes import EnvironmentFailure, Reply
from environments.host.wire import MAX_LINE_BYTES

LOOPBACK = "127.0.0.1"
AGENTS, RESOURCES, MODELS = "responses_api_agents", "resources_servers", "responses_api_models"
POLL_SECONDS = 0.02
NO_OTHER_MODEL = "Heldout plays only the policy. It has no model for a judge or a simulated user."


class Servers:
    def __init__(self, name: str, options: NemoGymOptions) -> None:
        self._config = _configuration(name, options)
        agents = self._of_kind(AGENTS)
        chosen = [options.agent] if options.agent else list(agents)
        if len(chosen) != 1 or chosen[0] not in agents:
            raise EnvironmentFailure(f"Set agent to one of the configuration's agents: {', '.join(agents) or 'none'}.")
        self._agent = agents[chosen[0]]
        self._episodes: dict[str, LoopEpisode] = {}
        self._refusals = 0
        listener = socket.create_server((LOOPBACK, 0))
        for model in self._of_kind(MODELS).values():
            model.update(host=LOOPBACK, port=listener.getsockname()[1])
        # A server that does not say would start a Ray cluster. Ray starts by itself if that server does use it.
        SimpleServer.ray_enabled = False
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        started = {each: self._start(each) for each in (*self._of_kind(RESOURCES), *chosen)}
        # Only now, since a process with threads cannot be forked safely.
        begin(self._serve_model(listener)).result()
        for each, (process, log) in started.items():
            self._await(each, process, log)

    def datasets(self, kind: str) -> list[str]:
        return [each["jsonl_fpath"] for each in self._agent.get("datasets") or () if each["type"] == kind]

    async def run(self, row: dict[str, Any], episode: LoopEpisode) -> dict[str, Any]:
        """One rollout. The agent passes `user` on to the model, and so tells whose request it is."""
        key, refusals = uuid4().hex, self._refusals
        body = row | {"responses_create_params": row["responses_create_params"] | {"user": key}}
        self._episodes[key] = episode
        try:
            url = f"http://{LOOPBACK}:{self._agent['port']}/run"
            async with aiohttp.request("POST", url, json=body, timeout=aiohttp.ClientTimeout()) as response:
                if not response.ok:
                    raise EnvironmentFailure(f"NeMo Gym's agent failed: {await response.text():.1000}")
                result: dict[str, Any] = await response.json()
        finally:
            del self._episodes[key]
        # A server may pay 0 when its judge fails. A judge's request names no rollout, so it could be any open one's.
        if self._refusals > refusals:
            result |= {"mask_sample": True, "failure_reason": NO_OTHER_MODEL}
        return result

    async def _serve_model(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=MAX_LINE_BYTES)
        app.router.add_post("/{path:.*}", self._respond)
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.SockSite(runner, listener, backlog=1024).start()

    async def _respond(self, request: Any) -> Any:
        """In the Responses API. NeMo Gym's own converter turns that into chat messages, and a reply back."""
        body = await request.json()
        if (episode := self._episodes.get(body.get("user"))) is None:
            self._refusals += 1
            return web.json_response(NO_OTHER_MODEL, status=400)
        converter = ResponsesConverter(return_token_id_information=False)
        try:
            asked = NeMoGymResponseCreateParamsNonStreaming.model_validate(body | {"model": "policy"})
            chat = converter.responses_to_chat_completion_create_params(asked)
            reply = await asyncio.wrap_future(episode.ask(chat.model_dump(exclude_unset=True)))
        except NoMoreTurns:
            # As NeMo Gym's own model server answers when the context is full. The agent then verifies what it has.
            reply = Reply("", truncated=True)
        except (ValueError, NotImplementedError) as error:
            return web.json_response(str(error), status=400)
        response = converter.chat_completion_to_response(asked, NeMoGymChatCompletion(**completion_of(reply)))
        return web.json_response(text=response.model_dump_json())

    def _of_kind(self, kind: str) -> dict[str, dict[str, Any]]:
        servers = {name: each for name, each in self._config.items() if isinstance(each, dict) and kind in each}
        return {name: next(iter(each[kind].values())) for name, each in servers.items()}

    def _start(self, name: str) -> tuple[Any, Path]:
        """As NeMo Gym starts it, but forked, which spares each server seconds of imports."""
        kind = AGENTS if AGENTS in self._config[name] else RESOURCES
        [(folder, fields)] = self._config[name][kind].items()
        program, log = resolve_path(Path(kind, folder, fields["entrypoint"])), Path(tempfile.mkdtemp(), "output")

        def serve() -> None:
            with log.open("w") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            os.environ[NEMO_GYM_CONFIG_DICT_ENV_VAR_NAME] = OmegaConf.to_yaml(self._config)
            os.environ[NEMO_GYM_CONFIG_PATH_ENV_VAR_NAME] = name
            os.chdir(program.parent)
            sys.path.insert(0, str(program.parent))
            sys.argv = [str(program)]
            runpy.run_path(str(program), run_name="__main__")

        process = multiprocessing.get_context("fork").Process(target=serve)
        process.start()
        return process, log

    def _await(self, name: str, process: Any, log: Path) -> None:
        """The host's own time limit ends the wait."""
        port = (self._of_kind(AGENTS) | self._of_kind(RESOURCES))[name]["port"]
        while process.is_alive():
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, port)) == 0:
                    return
            time.sleep(POLL_SECONDS)
        raise EnvironmentFailure(f"NeMo Gym's server {name} did not start: {_last_line(log)}")


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2][:1000]


def _configuration(name: str, options: NemoGymOptions) -> Any:
    paths = options.config_paths or [f"{RESOURCES}/{name}/configs/{name}.yaml"]
    if missing := [path for path in paths if not resolve_path(path).is_file()]:
        raise EnvironmentFailure(f"Neither the package nor NeMo Gym has {missing[0]}. Check the name or config_paths.")
    given = OmegaConf.merge(GlobalConfigDictParserConfig.NO_MODEL_GLOBAL_CONFIG_DICT, options.overrides)
    try:
        parsed = GlobalConfigDictParser().parse_no_environment(OmegaConf.merge(given, {"config_paths": paths}))
    except ConfigError as error:
        raise EnvironmentFailure(f"NeMo Gym refuses the configuration: {error}") from error
    return OmegaConf.to_container(parsed, resolve=True)
