"""What follows a run on pictures: its dataset, a warm start from it, its usage example and its chat."""

import io
import json
import runpy
import shutil

import pytest

from environments import media
from environments.actions import create_task_set
from recipes.actions.chats import next_question
from runs.actions.storage import store_upload
from tests.media.files import picture, png, saved, zipped
from tests.results.test_chat import ask, start
from tests.results.working import launched, team_recipe, work
from tests.support import runs
from tests.training.multimodal import save_media_model

WARM = {"examples": 16, "batch_size": 4, "epochs": 6, "learning_rate": 0.02}


def uploaded(member, name, content):
    return str(store_upload(member, name, io.BytesIO(content)).id)


@pytest.mark.slow
def test_a_run_on_pictures_can_be_learnt_from_used_and_asked(
    member, client, tiny_hub, settings, tmp_path, monkeypatch, capsys
):
    runs.make_worker(slots=8, folders=["seeing"])
    settings.INPUT_FOLDERS = {"seeing": str(save_media_model("smolvlm", tmp_path / "seeing"))}
    table = "image,question,answer\n" + "".join(f"{number}.png,?,7\n" for number in range(60))
    files = zipped({f"{number}.png": png(number) for number in range(60)} | {"tasks.csv": table})
    task_set, _ = create_task_set(member, {"files": [{"upload": uploaded(member, "pictures.zip", files)}]})
    choices = {
        "environment": {"task_set": str(task_set.id)},
        "model": {"folder": "seeing"},
        "defaults": {"tasks": 2, "steps": 2},
    }
    choices["trainer"] = {"prompts_per_step": 2, "samples_per_prompt": 4, "temperature": 0.1, "method": "full"}
    done = work(launched(client, recipe=team_recipe(member, warm_start=WARM, **choices).id), tmp_path)
    assert done.status == "succeeded", done.reason

    example = json.loads(client.get(f"/api/v1/runs/{done.id}/dataset.jsonl").getvalue().splitlines()[0])
    assert example["messages"][-2]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    again = team_recipe(member, id="again", warm_start={"source": "run", "run": str(done.id)}, **choices)
    second = work(launched(client, recipe=again.id), tmp_path)
    assert second.status == "succeeded", second.reason

    monkeypatch.chdir(tmp_path)
    shutil.copytree(tmp_path / str(done.id) / "outputs/model", f"heldout-{str(done.id)[:8]}/model")
    (tmp_path / "picture.png").write_bytes(png(0))
    snippet = client.get(f"/api/v1/runs/{done.id}/model/").json()["adapter"]["snippets"]["peft"]
    (tmp_path / "snippet.py").write_text(snippet)
    assert "pixel_values" in runpy.run_path("snippet.py")["inputs"]
    assert capsys.readouterr().out.endswith("7\n")

    holder, photo = start(client, done), saved(picture(1), "WEBP")
    assert (
        "notes.txt is not an image"
        in ask(client, done, status=400, files=[uploaded(member, "notes.txt", b"Hi")])["detail"]
    )
    turn = ask(client, done, "?", files=[uploaded(member, "photo.webp", photo)])
    [asked] = media.stored_messages(next_question(holder.id, close=False).messages["trained"])
    assert asked["content"] == [*turn["media"], media.text("?")] == [media.image(photo), media.text("?")]
