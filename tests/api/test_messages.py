"""An error names its field by its label. The API's `field` keeps the path."""

import re
from decimal import Decimal

import pytest

from heldout.errors import ApiError
from tests.plans.forms import submit, text_of
from tests.support.runs import COMMAND, QUICKSTART, make_worker, mark_qualified

RECIPE = {"recipe": QUICKSTART, "spending_limit": "1.00"}
OWN = {"id": "own", "environment": {"catalog": "reasoning-gym.chain_sum"}}
EXACT = {"kind": "exact"}


@pytest.mark.parametrize(
    ("route", "body", "field", "detail"),
    [
        ("runs", COMMAND | {"tags": ["x" * 65]}, "tags.0", "Tag 1 must have at most 64 characters."),
        ("runs", COMMAND | {"command": ["a", 1]}, "command.1", "Command, item 2 must be a valid string."),
        ("runs", COMMAND | {"grace_seconds": 1.5}, "grace_seconds", "Grace period must be a whole number."),
        ("runs", COMMAND | {"inputs": [{"run": None}]}, "inputs.0.name", "Input 1: name is required."),
        ("runs", COMMAND | {"env": {"my_lr": 1}}, "env.my_lr", "Environment variable “my_lr” must be a valid string."),
        ("runs", COMMAND | {"code": {"upload": "1"}}, "code.upload", "Upload must be a whole id."),
        ("runs", COMMAND | {"spend_limit": 1}, "spend_limit", "“spend_limit” is not a known field."),
        (
            "runs",
            RECIPE | {"settings": {"overrides": {"lora_rank": 0}}},
            "settings.overrides.lora_rank.0",
            "LoRA rank must be greater than or equal to 1.",
        ),
        (
            "recipes",
            OWN | {"grader": {"parts": [EXACT, EXACT, {"kind": "python", "function": "score"}]}},
            "grader.parts.2.python.sha256",
            "Grader part 3: uploaded file is required.",
        ),
        (
            "recipes",
            OWN | {"grader": {"parts": [EXACT | {"wieght": 1}]}},
            "grader.parts.0.exact.wieght",
            "Grader part 1: “wieght” is not a known field.",
        ),
    ],
)
def test_the_api_and_the_commands_use_labels(api, member, route, body, field, detail):
    problem = api(member).post(f"/api/v1/{route}/", body).json()
    assert (problem["field"], problem["detail"], str(ApiError(400, problem))) == (field, detail, detail)


def test_a_page_uses_labels(web, member):
    page = text_of(submit(web(member), "/new/?kind=command", command="true", spending_limit="1", tags="x" * 65))
    assert "Tag 1 must have at most 64 characters." in page
    assert "tags.0" not in page


@pytest.mark.parametrize(
    "shared", [{}, {"controls": {"seeds": 3}}, {"settings": {"overrides": {"lora_rank": [4, 8, 16]}}}], ids=str
)
def test_the_least_limit_that_an_error_names_is_the_whole_launchs(api, member, shared):
    make_worker(price_per_hour=Decimal("0.10"))
    mark_qualified(member)

    def launch(limit):
        return api(member).post("/api/v1/runs/", RECIPE | shared | {"spending_limit": limit})

    [refusal] = launch("0.0009").json()["errors"]
    least = re.search(r"Allow at least \$([0-9.]+),", refusal["detail"])[1]
    assert launch(str(Decimal(least) * Decimal("0.95"))).status_code == 400
    assert launch(least).status_code == 201
