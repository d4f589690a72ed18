"""NeMo Gym's own resources servers, agents and example data, as its wheel has them."""

import json

import pytest

from environments.check.run import check_environment
from environments.episodes import EnvironmentFailure, Reply, ToolCall
from environments.host.client import recite
from runs.protocol.vocabulary import Outcome
from tests.acceptance.frameworks import kit

COUNTER = "example_session_state_mgmt"
# NeMo Gym's three servers, each in a process of its own, and rows posted to the agent as its rollout collection does.
# Its model server asks a chat API, which gives the replies. `gym env start` would also make a venv for each.
OWN_RUNNER = """
import aiohttp, aiohttp.web, asyncio, json, os, subprocess, sys, time
from nemo_gym import PARENT_DIR
from nemo_gym.global_config import GlobalConfigDictParser
from omegaconf import OmegaConf
given = json.load(sys.stdin)
name, episodes = given["name"], given["episodes"]
paths = [f"resources_servers/{name}/configs/{name}.yaml", "responses_api_models/vllm_model/configs/vllm_model.yaml"]
policy = {"policy_base_url": "http://127.0.0.1:8000/v1", "policy_api_key": "none", "policy_model_name": "script"}
config = GlobalConfigDictParser().parse_no_environment(OmegaConf.create({"config_paths": paths, **policy}))
servers = {}
for kind in ("resources_servers", "responses_api_agents", "responses_api_models"):
    [key] = [key for key in config if OmegaConf.is_dict(config[key]) and kind in config[key]]
    [(folder, servers[kind])] = config[key][kind].items()
    variables = {"NEMO_GYM_CONFIG_DICT": OmegaConf.to_yaml(config), "NEMO_GYM_CONFIG_PATH": key}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen([sys.executable, "app.py"], cwd=PARENT_DIR / kind / folder, env=os.environ | variables, **quiet)
rows = [json.loads(line) for line in (PARENT_DIR / f"resources_servers/{name}/data/example.jsonl").open()]

async def chat(request):
    body = await request.json()
    turn = sum(each["role"] == "assistant" for each in body["messages"])
    choice = {"index": 0, "finish_reason": "stop", "message": episodes[int(body["user"])][1][turn]}
    completion = {"id": "1", "object": "chat.completion", "created": 0, "model": "", "choices": [choice]}
    return aiohttp.web.json_response(completion)

async def main():
    app = aiohttp.web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    await (runner := aiohttp.web.AppRunner(app)).setup()
    await aiohttp.web.TCPSite(runner, "127.0.0.1", 8000).start()
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), raise_for_status=True) as client:
        async with asyncio.timeout(240):
            for server in servers.values():
                while True:
                    try:
                        await client.get(f"http://127.0.0.1:{server.port}/")
                        break
                    except aiohttp.ClientError:
                        await asyncio.sleep(0.2)

        async def rollout(number, row):
            body = row | {"responses_create_params": row["responses_create_params"] | {"user": str(number)}}
            answer = await client.post(f"http://127.0.0.1:{servers['responses_api_agents'].port}/run", json=body)
            return (await answer.json())["reward"]

        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            rewards = await asyncio.gather(*(rollout(number, rows[row]) for number, (row, _) in enumerate(episodes)))
            seconds.append(time.perf_counter() - began)
    print(json.dumps({"rewards": rewards, "seconds": min(seconds)}))

asyncio.run(main())
"""
OWN_SERVER = """
from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer
from nemo_gym.judge import JudgeError

class Judged(SimpleResourcesServer):
    async def verify(self, body: BaseVerifyRequest) -> BaseVerifyResponse:
        if body.response.output_text == "judge":
            answer = await self.server_client.post("policy_model", "/v1/responses", json={"input": "Is it good?"})
            raise JudgeError(await answer.text())
        return BaseVerifyResponse(**body.model_dump(), reward=0.25)

if __name__ == "__main__":
    Judged.run_webserver()
"""
OWN_CONFIG = """
judged: {resources_servers: {judged: {entrypoint: app.py, domain: other}}}
judged_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: judged}
      model_server: {type: responses_api_models, name: policy_model}
      datasets: [{name: train, type: train, jsonl_fpath: questions.jsonl, license: MIT}]
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """With a server of a team's own, and questions in the form of `mcqa`, whose real ones are on the hub."""
    folder = tmp_path_factory.mktemp("nemo")
    (server := folder / "resources_servers" / "judged" / "configs").mkdir(parents=True)
    (server / "judged.yaml").write_text(OWN_CONFIG)
    (server.parent / "app.py").write_text(OWN_SERVER)
    rows = (
        {
            "responses_create_params": {"input": f"Is {number} even?\nA: yes\nB: no\nPut the letter in \\boxed{{}}."},
            "options": [{"A": "yes"}, {"B": "no"}],
            "expected_answer": "AB"[number % 2],
        }
        for number in range(40)
    )
    (folder / "questions.jsonl").write_text("".join(f"{json.dumps(row)}\r\n" for row in rows), "utf-8-sig")
    return kit.install("nemo-gym==0.7.0", folder=folder)


def calling(name, arguments):
    return Reply(
        "", tool_calls=[ToolCall(id="call_1", type="function", function={"name": name, "arguments": arguments})]
    )


def counting(task):
    """A question is such as "add 1 then add 2 then get the count"."""
    adding = [calling("increment_counter", f'{{"count": {word}}}') for word in task.prompt.split() if word.isdigit()]
    return [*adding, calling("get_counter_value", "{}"), Reply("Done.")]


def test_sessions_rewards_and_speed_are_nemo_gyms_own(package):
    with kit.hosted(package, "nemo_gym", COUNTER) as environment:
        tasks = kit.first_tasks(environment, 5)
        passed = kit.assert_scripted_passes(environment, tasks, lambda each: counting(each.task)[len(each.replies)])
        assert [tool["function"]["name"] for tool in passed[0].tools] == ["increment_counter", "get_counter_value"]
        kit.assert_silent_fails(environment, tasks)
        [stopped] = recite(environment, tasks[:1], [counting(tasks[0])[:1]])
        assert (stopped.ending.outcome, stopped.ending.reward) == (Outcome.FAILED, 0)

        mistakes = [calling("increment_counter", "{"), calling("increment_counter", "{}"), calling("unknown", "{}")]
        ways = (counting, lambda task: counting(task)[1:], lambda task: [*mistakes, *counting(task)])
        scripts = [way(task) for way in ways * 2 for task in tasks]
        tasks *= len(ways) * 2
        episodes = [
            (task.data["row"], [each.message for each in said]) for task, said in zip(tasks, scripts, strict=True)
        ]
        theirs = kit.run_in(package, OWN_RUNNER, {"name": COUNTER, "episodes": episodes})
        kit.assert_same_rewards(recite(environment, tasks, scripts), theirs["rewards"])
        kit.assert_overhead(
            "NeMo Gym",
            lambda: kit.seconds_of(recite, environment, tasks, scripts),
            lambda: theirs["seconds"],
            sum(map(len, scripts)),
        )


@pytest.mark.parametrize("name", ["example_multi_step", "mcqa"])
def test_a_server_with_a_known_answer_passes_the_environment_check(package, name):
    with kit.hosted(package, "nemo_gym", name) as environment:
        report = check_environment(environment)
    results = {each.key: each.result for each in report.findings}
    assert [results[key] for key in ("right", "junk", "deterministic")] == ["passed"] * 3, report


def test_the_gymnasium_agent_plays_its_own_turns(package):
    with kit.hosted(package, "nemo_gym", "example_multi_turn_gymnasium", {"pass_at": 1}) as environment:
        tasks = [task for task in environment.tasks(0) if "France" in task.prompt]
        [episode] = kit.assert_scripted_passes(environment, tasks, lambda _: "The Eiffel Tower.")
    assert [each["role"] for each in episode.messages] == ["user", "assistant"] * 3


def test_a_teams_own_server_gives_scores_and_a_masked_sample_is_an_error(package):
    with kit.hosted(package, "nemo_gym", "judged") as environment:
        tasks = kit.first_tasks(environment, 1)
        [scored], [masked] = (recite(environment, tasks, [[Reply(text)]]) for text in ("Yes.", "judge"))
    assert (scored.ending.outcome, scored.ending.reward) == (Outcome.SCORED, 0.25)
    assert (masked.ending.outcome, masked.ending.reward) == (Outcome.ERROR, None)
    assert "no model for a judge" in masked.ending.reason


def test_a_server_that_lacks_a_library_names_it(package):
    with (
        kit.hosted(package, "nemo_gym", "reasoning_gym") as environment,
        pytest.raises(EnvironmentFailure, match=r"did not start: .*reasoning_gym"),
    ):
        kit.first_tasks(environment, 1)


def test_the_real_model_completes_all_three_phases(package):
    kit.assert_three_phases(package, "nemo_gym", "mcqa", {"train_data": "questions.jsonl"})
