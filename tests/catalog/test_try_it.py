import re
import threading

import psutil
import pytest
from playwright.sync_api import expect

from environments.episodes import Split, Task
from environments.splits import split_of
from recipes.queries import plays as play_queries
from recipes.runtime import adapter_label
from runs.models import Worker
from tests.plans.forms import fields_of
from tests.support.adapters import install_adapter
from tests.support.browser import assert_accessible, screenshot
from tests.support.runs import QUICKSTART, make_worker
from tests.support.waiting import wait_until
from workers import plays as hosting
from workers.outages import RetriedTask

PLAYS = "/api/v1/plays/"
STARTING = 180_000
VAULT = """
    import json, os

    class Vault(Episode):
        def __init__(self, task): self.task = task
        def start(self): return self.task.opening
        def tools(self):
            parameters = {"type": "object", "properties": {"code": {"type": "string"}}}
            return [{"type": "function", "function": {"name": "dial", "parameters": parameters}}]
        def step(self, reply):
            if reply.text == "crash":
                os._exit(1)
            if any(json.loads(call["function"]["arguments"]) == {"code": "7"} for call in reply.tool_calls):
                return Judgement(Outcome.PASSED, 1.0, "7", "It opened.")
            return Turn([{"role": "user", "content": "<b>Still shut.</b>"}], -0.25)

    class Adapter(Environment):
        def __init__(self, *_): pass
        def tasks(self, seed): return (Task(f"Open vault {number}.", "7") for number in range(40))
        def episode(self, task): return Vault(task)
"""


def test_a_question_and_a_game_are_played_on_a_real_worker(stack, browse_stack):
    page = browse_stack(stack, "/catalog/reasoning-gym.chain_sum/")
    expect(page.get_by_text("Right answers pass", exact=True)).to_be_visible()
    screenshot(page, "environment-check")
    page.get_by_role("button", name="Try it").click()
    reply = page.get_by_label("Your reply")
    expect(reply).to_be_focused(timeout=STARTING)
    left, right = map(int, re.findall(r"-?\d+", page.locator(".transcript").inner_text().replace("- ", "-")))
    reply.fill(f"{left + right}0")
    page.keyboard.press("Enter")
    expect(page.locator("#judgement")).to_contain_text("Failed", timeout=STARTING)
    expect(page.locator("#judgement dd").nth(1)).to_have_text(str(left + right))
    assert_accessible(page)
    screenshot(page, "try-it-question")
    page.get_by_role("button", name="Next task").click()
    page.get_by_role("button", name="Play the reference move").click(timeout=STARTING)
    expect(page.locator("#judgement")).to_contain_text("Passed", timeout=STARTING)

    page.goto(f"{stack.url}/catalog/textarena.guess-the-number/")
    page.get_by_role("button", name="Try it").click()
    reply.fill("[10]", timeout=STARTING)
    page.keyboard.press("Enter")
    expect(page.locator(".transcript")).to_contain_text(re.compile("higher|lower|Congratulations"), timeout=STARTING)
    screenshot(page, "try-it-game")
    page.get_by_role("button", name="Leave").click()
    page.wait_for_url("**/catalog/textarena.guess-the-number/")
    worker = psutil.Process(stack.pid("worker"))
    wait_until(lambda: not [each for each in worker.children() if "environments.host" in " ".join(each.cmdline())])


@pytest.fixture
def vault(transactional_db, api, member, tmp_path, monkeypatch):
    """A team's recipe on a third party's adapter, and a worker that looks for plays without being woken."""
    install_adapter(tmp_path, monkeypatch, "vault", VAULT)
    worker = make_worker(labels={"device": "cpu", "training": "runtime-1", adapter_label("vault"): "1.0"})
    recipe = {"id": "vault", "environment": {"adapter": "vault", "name": "bank"}, "prompt": {"max_turns": 3}}
    assert api(member).post("/api/v1/recipes/", recipe).status_code == 201
    plays, stopped = hosting.Plays(worker), threading.Event()
    looking = RetriedTask("poll plays", plays.poll).repeat(0.05, stopped)
    yield Player(api(member))
    stopped.set()
    looking.join()
    plays.close()


class Player:
    def __init__(self, client):
        self.client = client

    def open(self):
        self.url = f"{PLAYS}{self.client.post(PLAYS, {'recipe': 'vault'}).json()['id']}/"
        return self.when(lambda play: play["status"] != "working")

    def when(self, condition):
        return wait_until(lambda: condition(play := self.client.get(self.url).json()) and play)

    def send(self, **move):
        return self.client.post(f"{self.url}moves/", move)

    def move(self, **move):
        assert self.send(**move).status_code == 200
        return self.when(lambda play: play["status"] != "working")


def test_a_move_that_is_sent_twice_is_played_once(vault, web, member):
    page, browser = f"/try/{vault.open()['id']}/", web(member)
    form = {"csrfmiddlewaretoken": fields_of(browser.get(page))["csrfmiddlewaretoken"], "reply": "Open."}
    for _ in range(2):
        assert browser.post(page, form).url == page
        vault.when(lambda play: play["status"] == "ready")
    for _ in range(2):
        assert vault.client.post(f"{vault.url}moves/", {"reply": "Now."}, headers={"Idempotency-Key": "k"}).json()["id"]
        play = vault.when(lambda play: play["status"] == "ready")
    assert [turn["content"] for turn in play["messages"] if turn["role"] == "assistant"] == ["Open.", "Now."]


def test_tools_turn_rewards_limits_and_a_crash(vault, web, member):
    play = vault.open()
    page = play["id"].join(("/try/", "/"))
    assert vault.send(tool="drill").json()["field"] == "tool"
    assert vault.send(reply="a", next_task=True).status_code == 400
    assert "not valid JSON" in web(member).post(page, {"tool": "dial", "arguments": "{code: 7"}).text
    assert "levels deep" in web(member).post(page, {"tool": "dial", "arguments": "[" * 150 + "]" * 150}).text
    assert "no scripted player" in vault.move(reference=True)["note"]
    assert vault.move(reply="Please.\0")["messages"][1] == {
        "role": "assistant",
        "content": "Please.\ufffd",
        "reward": -0.25,
    }
    assert "&lt;b&gt;Still shut." in web(member).get(page).text
    assert vault.move(tool="dial", arguments={"code": "7"})["judgement"]["outcome"] == "passed"
    assert vault.send(reply="Again.").status_code == 409

    vault.move(next_task=True)
    judgement = [vault.move(reply="No.") for _ in range(3)][-1]["judgement"]
    assert (judgement["outcome"], judgement["reward"]) == ("failed", -0.75)

    vault.move(next_task=True)
    judgement = vault.move(reply="crash")["judgement"]
    assert (judgement["outcome"], judgement["reward"]) == ("error", None)
    prompts = [vault.move(next_task=True)["messages"][0]["content"] for _ in range(12)]
    assert Split.HELD_OUT not in {split_of(Task(prompt, "7")) for prompt in prompts}


def test_an_idle_play_is_closed_with_its_process(vault, monkeypatch):
    before = set(psutil.Process().children())
    vault.open()
    assert set(psutil.Process().children()) - before
    monkeypatch.setattr(hosting, "IDLE_MINUTES", 0)
    assert "without a move" in vault.when(lambda play: play["status"] == "closed")["reason"]
    assert not set(psutil.Process().children()) - before
    assert vault.send(reply="Late.").status_code == 409


def test_what_cannot_be_played_says_why(api, member, owner, monkeypatch):
    def refusal(who=member, **body):
        return api(who).post(PLAYS, body).json()["detail"]

    assert "needs an online worker" in refusal(recipe=QUICKSTART)
    make_worker()
    assert "kept out" in refusal(environment="reasoning-gym.game_of_life_halting")
    assert "no adapter" in refusal(environment="fineenvs.watercolour")
    assert "officeqa=/path" in refusal(environment="officeqa.pro")
    assert "Xvfb and xdotool" in refusal(environment="desktop.errands")
    assert "need a sandbox" in refusal(environment="notebook.tables")
    assert "`textarena` extra" in refusal(environment="textarena.2048")
    assert "an agent in a sandbox" in refusal(environment="harbor")

    monkeypatch.setattr(play_queries, "PLAYS_PER_WORKER", 1)
    first, second = (api(member).post(PLAYS, {"recipe": QUICKSTART}).json()["id"] for _ in range(2))
    assert api(member).get(f"{PLAYS}{first}/").status_code == api(owner).get(f"{PLAYS}{second}/").status_code == 404
    assert "all are taken" in refusal(owner, recipe=QUICKSTART)
    Worker.objects.update(heartbeat_at=None)
    assert api(member).get(f"{PLAYS}{second}/").json()["reason"] == "Its worker has gone offline."
