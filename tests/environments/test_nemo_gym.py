"""Heldout's stand-in for NeMo Gym's model server, with a made-up agent. The acceptance tests have the library."""

import asyncio
import runpy
import sys
from unittest.mock import MagicMock

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from environments.adapters.nemo_gym import NemoGymOptions

PARTS = ("config_types", "global_config", "openai_utils", "responses_converter", "server_utils")


def test_a_reward_that_was_paid_after_a_refused_judge_call_is_masked(monkeypatch):
    for name in ("omegaconf", "nemo_gym", *(f"nemo_gym.{part}" for part in PARTS)):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    agent, model = {}, {}
    config = {"agent": {"responses_api_agents": {"a": agent}}, "model": {"responses_api_models": {"m": model}}}
    sys.modules["omegaconf"].OmegaConf.to_container.return_value = config
    real = runpy.run_module("environments.adapters.nemo_gym.servers")["Servers"]
    servers = type("Unforked", (real,), {"_start": lambda *_: (None, None), "_await": lambda *_: None})
    servers = servers("any", NemoGymOptions())

    async def run(request):
        if (await request.json())["judged"]:
            async with aiohttp.request("POST", f"http://127.0.0.1:{model['port']}/v1/responses", json={}) as answer:
                assert answer.status == 400
        return web.json_response({"reward": 0})

    async def results():
        (app := web.Application()).router.add_post("/run", run)
        async with TestServer(app) as server:
            agent["port"] = server.port
            return [await servers.run({"responses_create_params": {}, "judged": each}, None) for each in (True, False)]

    swallowed, plain = asyncio.run(results())
    assert swallowed["mask_sample"] and "no model for a judge" in swallowed["failure_reason"]
    assert plain == {"reward": 0}
