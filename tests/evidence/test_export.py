import base64
import csv
import hashlib
import io
import json
import re
import zipfile

import bagit
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from hypothesis import given, settings
from hypothesis import strategies as st

from runs.evidence.bundle.layout import is_litter, output_files, table_blocks
from runs.evidence.bundle.reader import MOST_EXPANSION
from runs.queries.results import RESULT_COLUMNS
from teams.models import AuditEntry
from tests.evidence.builders import ADAPTER, comparison, exported, files_of, imported, managed_run, paired, reported_run
from tests.support.runs import completion, external_run, finish, make_worker, queued_run, start

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(1)>"
AWKWARD_NAMES = [
    "100%0A.txt",
    "line\nbreak",
    "back\\slash",
    "é.txt",
    "A.txt",
    "a.txt",
    "x",
    "x/y",
    ".DS_Store",
    "end ",
    "NUL",
    "attestation.json",
]


def unpacked(bundle, folder):
    zipfile.ZipFile(io.BytesIO(bundle)).extractall(folder / "out")
    (bag,) = (folder / "out").iterdir()
    return bag


def test_results_are_spelled_as_the_standard_library_spells_them(api, owner, outsider):
    every_kind = "".join(map(chr, [*range(1, 256), 0x2028, 0xFFFF, 0x1F600]))
    numbers = [0, 1, 0.1, 1e-4, 1e-5, 1.5e-7, 5e-324, 2.0**-44, 1e15, 1e16, 1e22, 1.7e308]
    extras = {"message": every_kind, "grading": {"answer": every_kind}, "usage": {"turns": 2**63 - 1}}
    events = [completion("training", n, reward=-min(x, 1), duration_ms=x, **extras) for n, x in enumerate(numbers)]
    run, client = reported_run(owner, [*events, completion("training", "bare")]), api(owner)
    assert imported(api(outsider), exported(client, run)).status_code == 201

    run.attempts.filter(seq=1).update(grading={"é": numbers, "😀": 10**30, "\uffff": {"b": "", "aa": None}}, usage={})
    rows = run.attempts.order_by("seq").values(*RESULT_COLUMNS)
    left_out = [("usage", None), ("environment", None), ("reward_parts", None)]
    lines = ({name: value for name, value in row.items() if (name, value) not in left_out} for row in rows)
    assert files_of(exported(client, run))["data/results/training.jsonl"] == b"".join(table_blocks(lines))


def test_a_bundle_is_a_valid_bag_signed_by_the_consoles_key(api, owner, viewer, tmp_path):
    run = managed_run(owner, traces=False)
    bundle = exported(api(viewer), run)
    bagit.Bag(str(unpacked(bundle, tmp_path))).validate()
    files = files_of(bundle)
    envelope = json.loads(files["attestation.json"])
    payload, kind = base64.b64decode(envelope["payload"]), envelope["payloadType"].encode()
    key = load_pem_public_key(api().get("/api/v1/public-key/").content)
    key.verify(
        base64.b64decode(envelope["signatures"][0]["sig"]),
        b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload),
    )
    subjects = {each["name"]: each["digest"]["sha256"] for each in json.loads(payload)["subject"]}
    assert subjects == {
        path: hashlib.sha256(data).hexdigest() for path, data in files.items() if path.startswith("data/")
    }
    assert json.loads(files["data/comparison.json"]) == comparison(api(owner), run)
    record = json.loads(files["data/manifest.json"])
    assert (record["format_version"], record["stages"][0]["kind"]) == (1, "grpo")
    row = json.loads(files["data/results/baseline.jsonl"].splitlines()[0])
    assert (row["outcome"], row["reward"], row["grading"]["task"], row["grading"]["answer"]) == (
        "passed",
        1,
        "What is 0 + 0?",
        "0",
    )


@pytest.mark.parametrize("status", ["succeeded", "failed", "stopped", "lost"])
def test_any_ended_run_has_a_sound_bundle_whatever_its_outputs_are_called(api, owner, verify, tmp_path, status):
    outputs = {name: name.encode() for name in AWKWARD_NAMES} | {"empty": b""}
    bundle = exported(api(owner), reported_run(owner, paired(fixed=2), status, outputs, b"\xff\x00\r\n"))
    bag = unpacked(bundle, tmp_path)
    bagit.Bag(str(bag)).validate()
    assert [verify(each).status for each in (bundle, bag, bag.parent)] == [0, 0, 0]
    listed = json.loads((bag / "data/manifest.json").read_bytes())["outputs"]
    assert {entry["path"]: (bag / entry["file"]).read_bytes() for entry in listed} == outputs


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.sets(st.lists(st.text("aA._ %~\\\né", min_size=1, max_size=3), min_size=1, max_size=3).map("/".join), max_size=8)
)
def test_output_files_never_collide_on_any_file_system(paths):
    files = [file.lower() for file in output_files(list(paths)).values()]
    assert len(set(files)) == len(paths)
    for file in files:
        assert re.fullmatch(r"[ -$&-\[\]-~]+", file) and not is_litter(file)
        assert not any(part.endswith((" ", ".")) for part in file.split("/"))
        assert not any(other.startswith(f"{file}/") for other in files)


def test_outputs_can_be_listed_by_hash_only(api, owner, verify, tmp_path):
    run = managed_run(owner)
    bundle = exported(api(owner), run, "?outputs=false")
    bagit.Bag(str(unpacked(bundle, tmp_path))).validate()
    assert not any(path.startswith("data/outputs/") for path in files_of(bundle))
    assert files_of(bundle)["attestation.json"] == files_of(exported(api(owner), run))["attestation.json"]
    verified = verify(bundle)
    assert (verified.status, verified.findings["omitted"][f"data/outputs/{ADAPTER}"]) == (0, "left_out")
    assert api(owner).get(f"/api/v1/runs/{run.id}/evidence/?outputs=maybe").json()["field"] == "outputs"


def test_a_bundle_comes_in_blocks_and_a_repetitive_log_is_no_bomb(api, owner):
    run = reported_run(owner, [], outputs={"big": bytes(6 * 2**20)}, log=bytes(8 * 2**20))
    blocks = list(api(owner).get(f"/api/v1/runs/{run.id}/evidence/").streaming_content)
    assert max(map(len, blocks)) < 1.1 * 2**20
    members = zipfile.ZipFile(io.BytesIO(b"".join(blocks))).infolist()
    assert max(member.file_size / member.compress_size for member in members) < MOST_EXPANSION


def test_an_unfinished_run_has_no_bundle_yet(api, owner):
    response = api(owner).get(f"/api/v1/runs/{external_run(owner).id}/evidence/")
    assert (response.status_code, "CSV" in response.json()["detail"]) == (409, True)


def test_the_values_of_a_commands_variables_stay_out_of_its_bundle(api, owner):
    make_worker()
    run = finish(start(queued_run(owner, env={"API_KEY": "pasted-by-mistake"})))
    files = files_of(exported(api(owner), run))
    assert json.loads(files["data/provenance.json"])["specification"]["env"] == ["API_KEY"]
    assert not any(b"pasted-by-mistake" in content for content in files.values())


def test_text_is_inert_in_a_spreadsheet_and_numbers_stay_numbers(api, web, owner):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "＝1", 'a;=1,"b"\nc', "plain"]
    events = [completion("training", text, "scored", reward=-0.5, message=text) for text in texts]
    run = reported_run(owner, [*events, completion("baseline", "other")])
    for client, root in ((api(owner), "/api/v1"), (web(owner), "")):
        text = client.get(f"{root}/runs/{run.id}/attempts.csv?phase=training").getvalue().decode()
        rows = list(csv.DictReader(io.StringIO(text, newline="")))
        assert [row["task_id"] for row in rows] == [f"'{each}" for each in texts[:7]] + texts[7:]
        assert (rows[0]["message"], rows[0]["reward"], rows[0]["duration_ms"]) == ("'=1+1", "-0.5", "")
        assert ",-0.5," in text
        lines = client.get(f"{root}/runs/{run.id}/attempts.jsonl?phase=training").getvalue().splitlines()
        assert [json.loads(line)["task_id"] for line in lines] == texts
        assert client.get(f"{root}/runs/{run.id}/attempts.csv?phase=warmup").status_code == 400


def test_model_output_is_never_markup(api, web, owner):
    grading = dict.fromkeys(("task", "expected", "answer"), MARKUP)
    events = [event | {"grading": grading} for event in paired(fixed=3, regressed=1)]
    run = reported_run(owner, events, name=MARKUP, model_label=MARKUP, config={MARKUP: MARKUP})
    other = reported_run(owner, paired(both_failed=4))
    report = files_of(exported(api(owner), run))["data/report.html"].decode()
    assert not re.search(r"<(script|img|link|iframe)|href=|url\(", report)
    for page in (
        report,
        *(web(owner).get(url).text for url in (f"/runs/{run.id}/comparison/", f"/compare/?a={other.id}&b={run.id}")),
    ):
        assert "&lt;script&gt;alert(1)" in page
        assert "<script>alert" not in page and "<img src=x" not in page


def test_a_shared_link_shows_the_report_to_anyone_until_it_is_revoked(api, client, member, viewer, outsider):
    route = f"/api/v1/runs/{reported_run(member, paired(fixed=20)).id}/share/"
    assert [api(each).post(route).status_code for each in (viewer, outsider)] == [403, 404]
    link = api(member).post(route).json()["url"]
    assert api(member).post(route).json()["url"] == link
    assert api(viewer).get(route).json() == {"url": None}
    shown = client.get(link)
    assert "Improved" in shown.text
    assert "sandbox" in shown["Content-Security-Policy"]
    assert (client.post(link).status_code, client.get(link[:-2] + "/").status_code) == (405, 404)
    assert api(member).delete(route).status_code == 204
    assert api(member).post(route).json()["url"] != link
    assert client.get(link).status_code == 404
    assert AuditEntry.objects.filter(action__startswith="report.").count() == 3
