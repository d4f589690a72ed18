import json
import threading
from collections import defaultdict

import pytest
from django.core.files.storage import default_storage
from PIL import Image

from environments import media
from environments.queries import input_of
from environments.task_sets import importing
from heldout.api import Client
from heldout.files import task_file
from heldout.media import inlined
from runs.models import Media
from runs.protocol.media import media_in
from runs.protocol.spec import RunSpec
from runs.runtimes.folder import RunFolder
from teams.actions.credentials import create_token
from tests.media.files import data_uri, encoded, image_url, picture, png, saved, tarred, tone, zipped
from tests.support.commands import HELDOUT, run_command, shell_environment
from tests.support.untidy import delimited, workbook
from tests.tasks.files import json_lines, parquet, read, tasks_in, uploaded
from workers.staging import may_read, stage
from workers.storage import read_stored

SETS, ASK, EIGHT = "/api/v1/task-sets/", "What is it?", range(8)
FILES = {f"pics/{n}.png": png(n) for n in EIGHT}
TEXT = {"type": "text", "text": ASK}


def table(name="pics/{}.png", heading="image"):
    return delimited([(heading, "question", "answer"), *((name.format(n), ASK, f"thing {n}") for n in EIGHT)])


def rows(**cells):
    return [{name: cell(n) for name, cell in cells.items()} | {"answer": f"thing {n}"} for n in EIGHT]


def asked(**cells):
    return rows(question=lambda _: ASK, **cells)


def chat(*content):
    return [{"role": "user", "content": list(content)}]


SAME = {
    "a tar.gz": {"t.csv": table(), "p.tgz": tarred(FILES)},
    "a tar": {"t.csv": table(), "p": tarred(FILES, "w")},
    "loose files": {"t.csv": table(), **{f"{n}.png": png(n) for n in EIGHT}},
    "a table inside, from a Mac": {
        "all.zip": zipped(
            {f"set/{name}": data for name, data in (FILES | {"metadata.csv": table(heading="file_name")}).items()}
            | {"__MACOSX/set/._metadata.csv": b"\0", "__MACOSX/set/pics/._0.png": b"\0", "README.md": "Hello"}
        )
    },
    "a workbook": {
        "t.xlsx": workbook({"S": [("Photo", "Question", "Answer"), *((f"{n}.PNG", ASK, f"thing {n}") for n in EIGHT)]}),
        "p.zip": zipped(FILES),
    },
    "Windows paths": {"t.csv": table("C:\\Users\\me\\pics\\{}.png"), "p.zip": zipped(FILES)},
    "no extensions": {"t.csv": table("{}", "image_id"), "p.zip": zipped(FILES)},
    "Parquet": {"t": parquet(asked(image=lambda n: {"bytes": png(n), "path": f"{n}.png"}))},
    "Parquet with a list and a mark": {
        "t": parquet(rows(problem=lambda _: f"<image>{ASK}", images=lambda n: [{"bytes": png(n), "path": None}]))
    },
    "Parquet for TRL": {
        "t": parquet(rows(prompt=lambda _: chat({"type": "image", "text": None}, TEXT), images=lambda n: [png(n)]))
    },
    "numbered marks": {
        "t": parquet(rows(question=lambda _: f"<image 1> {ASK}", image_1=png, image_2=lambda _: None)),
    },
    "as a file and as its bytes": {
        "t": parquet(asked(image=lambda n: f"pics/{n}.png", decoded_image=png)),
        "p.zip": zipped(FILES),
    },
    "data URIs": {"t": json_lines(asked(image=lambda n: data_uri(png(n))))},
    "bare base64": {"t": json_lines(asked(image=lambda n: encoded(png(n))))},
    "the client's rows": {"t": json_lines(inlined(asked(image=picture)))},
    "OpenAI's messages": {"t": json_lines(rows(messages=lambda n: chat(image_url(png(n)), TEXT)))},
    "messages that name files": {
        "t": json_lines(rows(messages=lambda n: chat({"type": "image", "image": f"pics/{n}.png"}, TEXT))),
        "p.zip": zipped(FILES),
    },
    "LLaVA's": {
        "t": json_lines(
            {"image": f"{n}.png", "conversations": [{"from": "human", "value": f"<image>\n{ASK}"}, reply]}
            for n in EIGHT
            for reply in [{"from": "gpt", "value": f"thing {n}"}]
        ),
        "p.zip": zipped(FILES),
    },
}


def essence(files):
    return [(task["messages"], task["answer"], task["split"]) for task in tasks_in(files)]


@pytest.mark.parametrize("name", SAME)
def test_every_layout_gives_the_tasks_of_a_table_and_a_zip(name):
    plain = essence({"t.csv": table(), "p.zip": zipped(FILES)})
    assert [each[0] for each in plain] == [chat(media.image(png(n)), TEXT) for n in EIGHT]
    assert essence(SAME[name]) == plain


def test_a_folder_is_packed_with_nothing_but_its_tables_and_media(tmp_path):
    (tmp_path / "pics").mkdir()
    for name, content in (FILES | {"t.csv": table().encode(), "key.pem": b"secret", ".notes.json": b"secret"}).items():
        (tmp_path / name).write_bytes(content)
    with task_file(tmp_path) as packed:
        assert b"secret" not in packed.read_bytes()
        assert len(tasks_in({packed.name: packed.read_bytes()})) == 8


def test_each_table_of_an_archive_names_the_files_beside_it():
    files = {f"training_data/{split}/metadata.csv": table("{}.png") for split in ("train", "test")}
    files |= {f"training_data/{split}/{n}.png": png(n + at) for at, split in ((0, "train"), (8, "test")) for n in EIGHT}
    held_out = [task for task in tasks_in({"all.zip": zipped(files)}) if task["split"] == "held_out"]
    assert [media.read(media_in(task)[0]) for task in held_out] == [png(n + 8) for n in EIGHT]


REFUSED = {
    "missing": (dict(list(FILES.items())[1:]), table(), "Row 2 names “pics/0.png” in the column image, and it is not"),
    "another folder": (FILES, table("cats/{}.png"), "is not among the files"),
    "two of a name": (FILES | {"old/0.png": png(9)}, table("{}.png"), "could be “old/0.png” or “pics/0.png”"),
    "damaged": (FILES | {"pics/1.png": png()[:99]}, table(), "Row 3 names “pics/1.png”, which is not an image"),
    "too large": (FILES | {"pics/1.png": saved(Image.new("1", (8001, 8000)))}, table(), "limit of 64 million pixels"),
    "no column": (FILES, "question,answer\nA?,1\n", "No column names the files"),
    "marks": (FILES, "image,question,answer\n0.png,<image> or <image>?,1\n", "has 2 marks such as <image>"),
    "one in the text": (FILES, "image,question,answer\n0.png,As ![](1.png)?,1\n", "has an image in its text"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_model_would_not_get_stops_the_import(name):
    files, rows, cause = REFUSED[name]
    assert cause in read({"t.csv": rows, "p.zip": zipped(files)}).report.error


def test_a_picture_of_the_solution_is_not_shown():
    report = read(parquet(asked(image=png, solution_image=lambda n: png(n + 8)))).report
    assert (report.media, report.mapping.media) == ({"image": 8}, ["image"])
    assert "The model is not given what is in solution_image." in report.notes


def test_a_held_out_picture_is_not_trained_on_though_it_was_saved_again():
    again = {f"new/{n}.webp": saved(picture(n), "WEBP", lossless=True) for n in EIGHT}
    report = read({"test.csv": table(), "train.csv": table("{}.webp"), "p.zip": zipped(FILES | again)}).report
    assert (report.overlap.count, report.splits["held_out"], report.tasks) == (8, 8, 8)


def test_a_pair_of_equal_pictures_is_shown_as_two():
    tasks = tasks_in(parquet(asked(image_1=png, image_2=lambda n: png(n + 8 * (n % 2)))))
    assert [len(media_in(task)) for task in tasks] == [2] * 8


@pytest.mark.parametrize("has_a_test_split", [False, True])
def test_questions_about_one_picture_share_a_split(has_a_test_split):
    records = [
        {"image": png(n), "question": f"Part {part}?", "answer": "a"}
        | ({"split": "test" if n < 4 else "train"} if has_a_test_split else {})
        for n in range(20)
        for part in range(3)
    ]
    splits = defaultdict(set)
    for task in tasks_in(parquet(records)):
        splits[media_in(task)[0]["sha256"]].add(task["split"])
    assert {len(each) for each in splits.values()} == {1}
    assert len(set.union(*splits.values())) == 4


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (lambda n: {"audio": {"bytes": tone(300 + n, kind="FLAC")}, "file": "/a/b.flac", "text": "GO ON"}, "wer"),
        (lambda n: {"image": png(n), "latex": f"\\frac{{1}}{{{n}}}"}, "edit_distance"),
        (lambda n: {"image": png(n), "instruction": "Click OK.", "bbox": [1, 2, 3, 4 + n]}, "point"),
        (lambda n: {"image": png(n), "label": "cat"}, "exact"),
    ],
)
def test_a_file_may_be_the_whole_question_and_gets_a_grader_that_fits(record, kind):
    report = read(parquet(list(map(record, EIGHT))), instruction="Say it.").report
    assert (report.error, report.tasks, report.grader["parts"][0]["kind"]) == (None, 8, kind)
    assert report.sample[0]["prompt"] == "Click OK.\n\n" * (kind == "point") + "Say it."


def body_of(client, files=FILES):
    return {"files": uploaded(client, zipped(files), "pics.zip") + uploaded(client, table(), "quiz.csv")}


def test_a_set_keeps_its_pictures_once_until_it_is_deleted(
    api, member, outsider, temporary_storage, django_capture_on_commit_callbacks
):
    client = api(member)
    body = body_of(client)
    assert client.post(f"{SETS}preview/", body).json()["media"] == {"image": 8}
    assert not Media.objects.exists()
    sets = [client.post(SETS, body | {"options": {"held_out_percent": each}}).json() for each in (10, 90)]
    assert (sets[0]["name"], sets[0]["media"], Media.objects.count()) == ("quiz", ["image"], 8)
    [part] = media_in(client.get(f"{SETS}{sets[0]['id']}/tasks/").json()["results"][0])
    url = f"/api/v1/media/{part['sha256']}/"
    assert (client.get(url).content, api(outsider).get(url).status_code) == (png(0), 404)
    keys = list(Media.objects.values_list("key", flat=True))
    for made, left in zip(sets, (8, 0), strict=True):
        with django_capture_on_commit_callbacks(execute=True):
            assert client.delete(f"{SETS}{made['id']}/").status_code == 204
        assert (Media.objects.count(), sum(map(default_storage.exists, keys))) == (left, left)


def test_a_downloaded_set_imports_as_the_same_tasks(api, member, temporary_storage):
    client, photos = api(member), {name: saved(picture(n), "JPEG", comment="x") for n, name in enumerate(FILES)}
    made = client.post(SETS, body_of(client, photos)).json()
    tasks = client.get(f"{SETS}{made['id']}/tasks/").json()["results"]
    again = essence({"quiz.zip": client.get(f"{SETS}{made['id']}/file/").getvalue()})
    assert again == [(task["messages"], task["answer"], task["split"]) for task in tasks]


def test_a_preview_shows_pictures_and_stops_early(api, web, member, temporary_storage, monkeypatch):
    monkeypatch.setattr(importing, "PREVIEW_WORK", 250_000)
    files = [each["upload"] for each in body_of(api(member))["files"]]
    page = web(member).get("/tasks/new/columns/", {"file": files}).text
    assert page.count('<img src="data:image/webp;base64,') == 3
    assert "These figures are for the first 3 rows" in page


def test_a_job_gets_the_files_that_its_tasks_name(api, member, temporary_storage, tmp_path, monkeypatch):
    api(member).post(SETS, body_of(api(member)))
    task_set, folder = member.team.task_sets.get(), RunFolder(tmp_path)
    folder.inputs.mkdir()
    stage(
        spec := RunSpec(command=[], inputs=[input_of(task_set)], job={"recipe": {}}),
        folder,
        threading.Event(),
        read_stored,
    )
    monkeypatch.setenv("HELDOUT_INPUTS", str(folder.inputs))
    parts = media_in(list(map(json.loads, (folder.inputs / "tasks/tasks.jsonl").read_bytes().splitlines())))
    assert list(map(media.read, parts)) == list(FILES.values())
    assert may_read(spec, f"{task_set.key}#{parts[0]['sha256']}")
    assert not may_read(spec, f"teams/another/environments/a#{parts[0]['sha256']}")


@pytest.mark.django_db(transaction=True)
def test_the_command_and_the_client_send_a_folder(live_server, member, temporary_storage, tmp_path):
    (folder := tmp_path / "quiz").joinpath("pics").mkdir(parents=True)
    for name, content in (FILES | {"quiz.csv": table().encode()}).items():
        (folder / name).write_bytes(content)
    token = create_token(member, "test")[1]
    env = shell_environment(tmp_path, HELDOUT_URL=live_server.url, HELDOUT_TOKEN=token)
    sent = run_command(HELDOUT, "tasks", "upload", folder / "quiz.csv", folder / "pics", env=env)
    client = Client(live_server.url, token)
    assert client.add_task_set(folder)["id"] == sent.stdout.strip(), sent.stderr
    [part] = media_in(client.tasks(client.add_task_set(asked(image=picture))["id"])[0])
    client.save_media(part["sha256"], tmp_path / "first.png")
    assert (tmp_path / "first.png").read_bytes() == png(0)
