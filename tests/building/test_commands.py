import json

from teams.actions.credentials import create_token
from tests.client.conftest import offline  # noqa: F401
from tests.support.runs import mark_qualified


def test_a_file_is_saved_exported_and_swept(offline, live_server, transactional_db, member, client):  # noqa: F811
    shell = offline
    shell.env |= {"HELDOUT_URL": live_server.url, "HELDOUT_TOKEN": create_token(member, "tests")[1]}
    shell.write("sums.toml", 'id = "sums"\n[environment]\ntask_set = "sums"\n')
    assert shell.heldout("recipe", "save", "sums.toml").stdout.startswith("sums@1: It has not qualified")
    mark_qualified(member, "sums")
    shell.heldout("recipe", "export", "sums", "-o", "copy.json")
    assert shell.heldout("recipe", "save", "copy.json", "--qualify").stdout == "sums@1: Available.\n"
    assert [each["id"] for each in json.loads(shell.heldout("recipe", "ls", "--json").stdout)][:1] == ["sums@1"]

    for command in ("launch", "evaluate"):
        run = shell.json(command, "sums", "--max-new-tokens", "2000", "--spending-limit", "1")
        assert run["config"]["max_new_tokens"] == 2000

    review = shell.heldout("launch", "sums", "--review", "--spending-limit", "1").stdout
    assert review.startswith("About ") and "no worker that could run it has reported its memory" in review
    assert "ambiguous" in shell.heldout("launch", "sums", "--set", "kl_coefficient=0,1", status=2).stderr
    values = [
        "--set",
        "learning_rate=1e-4,3e-4",
        "--set",
        "loss_type=dapo,cispo",
        "--set",
        "mask_truncated_completions=true",
    ]
    run = shell.json("launch", "sums", *values, "--spending-limit", "10")
    assert shell.heldout("sweep", run["id"][:8]).stdout.count("queued") == 5
    assert shell.json("sweep", run["id"], "--stop")["status"] == "stopped"
