"""NeMo Gym's own agent and resources servers, on the sandbox's loopback, with Heldout in place of the model server."""

import json
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from uuid import uuid4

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
from omegaconf import OmegaConf

from environments.adapters.nemo_gym import NemoGymOptions
from environments.episodes import EnvironmentFailure, Message, Reply, Tool

LOOPBACK = "127.0.0.1"
AGENTS, RESOURCES, MODELS = "responses_api_agents", "resources_servers", "responses_api_models"
POLL_SECONDS = 0.02
NO_OTHER_MODEL = "Heldout plays only the policy. It has no model for a judge or a simulated user."

Ask = Callable[[list[Message], list[Tool]], Reply]


class Servers:
    def __init__(self, name: str, options: NemoGymOptions) -> None:
        self._config = _configuration(name, options)
        agents = self._of_kind(AGENTS)
        chosen = [options.agent] if options.agent else list(agents)
        if len(chosen) != 1 or chosen[0] not in agents:
            raise EnvironmentFailure(f"Set agent to one of the configuration's agents: {', '.join(agents) or 'none'}.")
        self._agent = agents[chosen[0]]
        self._model = ModelServer()
        for model in self._of_kind(MODELS).values():
            model.update(host=LOOPBACK, port=self._model.server_port)
        started = {each: self._start(each) for each in (*self._of_kind(RESOURCES), *chosen)}
        # Only now, since a process with threads cannot be forked safely.
        threading.Thread(target=self._model.serve_forever, daemon=True).start()
        for each, (process, log) in started.items():
            self._await(each, process, log)

    def datasets(self, kind: str) -> list[str]:
        """The files of that type which the configuration names, and which are here."""
        named = (each["jsonl_fpath"] for each in self._agent.get("datasets") or () if each["type"] == kind)
        return [path for path in named if resolve_path(path).is_file()]

    def run(self, row: dict[str, Any], ask: Ask) -> dict[str, Any]:
        """One rollout. The agent passes `user` on to the model, and so tells whose request it is."""
        key = uuid4().hex
        body = row | {"responses_create_params": row["responses_create_params"] | {"user": key}}
        self._model.askers[key] = ask
        try:
            with closing(HTTPConnection(LOOPBACK, self._agent["port"])) as connection:
                connection.request("POST", "/run", json.dumps(body).encode(), {"Content-Type": "application/json"})
                response = connection.getresponse()
                content = response.read().decode(errors="replace")
        finally:
            del self._model.askers[key]
        if response.status != 200:
            raise EnvironmentFailure(f"NeMo Gym's agent answered {response.status}: {content:.1000}")
        return json.loads(content)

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


class ModelServer(ThreadingHTTPServer):
    """Speaks the Responses API. NeMo Gym's own converter turns that into chat messages, and a reply back."""

    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.askers: dict[str, Ask] = {}
        self._converter = ResponsesConverter(return_token_id_information=False)

    def answer(self, body: dict[str, Any]) -> str:
        if (ask := self.askers.get(body.get("user", ""))) is None:
            raise EnvironmentFailure(NO_OTHER_MODEL)
        request = NeMoGymResponseCreateParamsNonStreaming.model_validate(body | {"model": "policy"})
        chat = self._converter.responses_to_chat_completion_create_params(request).model_dump(exclude_unset=True)
        reply = ask(list(map(_message, chat["messages"])), chat.get("tools", []))
        reason = "length" if reply.truncated else "tool_calls" if reply.tool_calls else "stop"
        choice = {"index": 0, "finish_reason": reason, "message": reply.message}
        completion = NeMoGymChatCompletion(id="", object="chat.completion", created=0, model="policy", choices=[choice])
        return self._converter.chat_completion_to_response(request, completion).model_dump_json()


def _message(message: dict[str, Any]) -> Any:
    """Few chat templates know the role `developer`."""
    content = message.get("content") or ""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        content = "\n".join(part["text"] for part in content)
    return message | {"role": "system" if message["role"] == "developer" else message["role"], "content": content}


class _Handler(BaseHTTPRequestHandler):
    server: ModelServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            status, content = 200, self.server.answer(json.loads(body)).encode()
        except Exception as error:
            # The agent would retry a dropped connection for ever.
            status, content = 400, json.dumps(str(error)).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
