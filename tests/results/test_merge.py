import pytest

from runs.models import Run
from tests.building.own import SMALL, save_tiny_model, saved, task_set_of
from tests.building.test_jobs import work
from tests.results.working import LIMIT, launched, staged
from tests.support.runs import make_worker, mark_qualified
from training.merge import merge


def test_a_folder_is_merged_only_while_it_holds_the_model_that_was_trained(member, client, tmp_path, monkeypatch):
    make_worker(folders=["tiny"])
    task_set_of(member)
    mark_qualified(member, recipe := saved(client, model={"folder": "tiny"}, **SMALL)["id"])
    launched(client, recipe=recipe)
    [trained] = work(tmp_path, folder := save_tiny_model(tmp_path / "tiny"))
    response = client.post(f"/api/v1/runs/{trained.id}/model/merge/", LIMIT)
    assert response.status_code == 201, response.content
    merging = Run.objects.get(pk=response.json()["id"])
    inputs, config = staged(merging, tmp_path).inputs, merging.specification.job["config"]
    (inputs / "model").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HELDOUT_FAILURE", "failure")
    merge(inputs, config, tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors").is_file()
    (folder / "chat_template.jinja").write_text("Another.")
    with pytest.raises(SystemExit):
        merge(inputs, config, tmp_path / "again")
    assert "The files of tiny have changed" in (tmp_path / "failure").read_text()
