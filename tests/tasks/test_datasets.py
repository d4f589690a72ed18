import pytest
from huggingface_hub import constants

from teams.actions.secrets import set_secret
from tests.tasks.files import as_csv, parquet, sums
from tests.tasks.hub import COMMIT, TOKEN, serving


def shard(numbers):
    return parquet([{"question": question, "answer": answer} for question, answer in sums(numbers)])


def config(name, splits=("train", "test")):
    return {
        "config_name": name,
        "data_files": [{"split": each, "path": f"{name}/{each}-*"} for each in splits],
    }


CSV = as_csv(sums(range(30))).encode()
SHARDS = {"train": range(20), "test": range(20, 27), "test_hard": range(30, 35), "testmini": range(40, 43)}


def dataset(*splits, card=True):
    files = {f"main/{name}-00000-of-00001.parquet": shard(SHARDS.get(name, range(50, 54))) for name in splits}
    return {"files": files} | ({"configs": [config("main", splits)]} if card else {})


DATASETS = {
    "lab/hard": dataset("train", "test", "test_hard"),
    "lab/hard-no-card": dataset("train", "test", "test_hard", card=False),
    "lab/mini": dataset("train", "testmini", "unsupervised"),
    "lab/both": dataset("test", "testmini"),
    "lab/other": dataset("train", "challenge"),
    "lab/sums": {
        "configs": [config("main"), config("hard")],
        "files": {
            "README.md": b"",
            "main/train-00000-of-00002.parquet": shard(range(10)),
            "main/train-00001-of-00002.parquet": shard(range(10, 20)),
            "main/test-00000-of-00001.parquet": shard(range(20, 27)),
            "hard/train-00000-of-00001.parquet": shard(range(90, 99)),
        },
    },
    "lab/gated": {"gated": True, "files": {"data/train.csv": CSV, "dataset_infos.json": b"{}"}},
    "lab/benchmark": {"files": {"test.csv": CSV}},
    "lab/loose": {"files": {"full.csv": CSV, "pro.csv": CSV}},
    "lab/script": {"files": {"script.py": b"raise SystemExit"}},
    "lab/huge": {"size": 2**30, "files": {"train.csv": CSV}},
}


@pytest.fixture
def hub(monkeypatch):
    with serving(DATASETS) as server:
        # What HF_ENDPOINT sets when the library is imported.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_the_operators_token")
        yield server


def imported(client, **dataset):
    fetched = client.post("/api/v1/task-sets/dataset/", dataset)
    assert fetched.status_code == 201, fetched.content
    return client.post("/api/v1/task-sets/", fetched.json()).json()


def test_a_dataset_keeps_its_split_and_names_its_commit(hub, api, member):
    made = imported(api(member), dataset="lab/sums", config="main")
    assert (made["name"], made["tasks"], made["splits"]["held_out"]) == ("lab/sums", 27, 7)
    assert made["origin"].startswith(f"lab/sums@{COMMIT[:12]}/main/train-00000")
    assert hub.tokens == {None}


def test_a_test_split_alone_is_for_evaluation(hub, api, member):
    assert imported(api(member), dataset="lab/benchmark")["evaluation_only"]
    assert not imported(api(member), dataset="lab/loose", config="pro.csv")["evaluation_only"]


@pytest.mark.parametrize(
    ("name", "held_out"),
    [
        ("lab/hard", {"test": 7, "test_hard": 5}),
        ("lab/hard-no-card", {"test": 7, "test_hard": 5}),
        ("lab/both", {"test": 7, "testmini": 3}),
        ("lab/other", {"challenge": 4}),
    ],
)
def test_of_several_test_splits_the_user_chooses_one(hub, api, member, name, held_out):
    problem = api(member).post("/api/v1/task-sets/dataset/", {"dataset": name}).json()
    assert problem["field"] == "test_split"
    for split, count in held_out.items():
        assert split in problem["detail"]
        made = imported(api(member), dataset=name, test_split=split)
        assert (made["splits"]["held_out"], made["tasks"]) == (count, count + 20 * (name != "lab/both"))


def test_testmini_is_a_test_split(hub, api, member):
    made = imported(api(member), dataset="lab/mini")
    assert (made["splits"]["held_out"], made["tasks"]) == (3, 23)


def test_a_gated_dataset_needs_the_teams_own_token(hub, api, member, outsider):
    set_secret(member, "HF_TOKEN", TOKEN)
    assert not imported(api(member), dataset="lab/gated")["evaluation_only"]
    refused = api(outsider).post("/api/v1/task-sets/dataset/", {"dataset": "lab/gated"}).json()
    assert "is gated" in refused["detail"]
    assert "HF_TOKEN" in refused["detail"]
    assert hub.tokens == {None, f"Bearer {TOKEN}"}


def test_what_cannot_be_fetched_is_explained(hub, api, member):
    for body, field, words in [
        ({"dataset": "lab/sums"}, "config", "Choose one of: main, hard"),
        ({"dataset": "lab/loose"}, "config", "Choose one of: full.csv, pro.csv"),
        ({"dataset": "lab/sums", "revision": "v9"}, "revision", "no branch"),
        ({"dataset": "lab/script"}, "dataset", "is a script"),
        ({"dataset": "lab/huge"}, "dataset", "at most 256 MiB"),
        ({"dataset": "lab/missing"}, "dataset", "no dataset lab/missing"),
        ({"dataset": "not a name"}, "dataset", "not a dataset's name"),
    ]:
        problem = api(member).post("/api/v1/task-sets/dataset/", body).json()
        assert (problem["field"], words in problem["detail"]) == (field, True), problem
    assert not member.team.uploads.exists()


def test_the_page_leads_from_a_dataset_to_its_preview(hub, web, member):
    page = web(member).post("/tasks/new/dataset/", {"dataset": "lab/sums", "config": "main"}, follow=True)
    assert "Import 27 tasks" in page.text
