"""`heldout verify`, on the bundle of a real managed run. That bundle is of version 1, and must verify for ever."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runs.evidence.bundle import reader
from runs.evidence.bundle.layout import digest_blocks, tag_files
from tests.evidence.builders import BUNDLE, PUBLIC_KEY, files_of, resigned, zipped

FILES = files_of(BUNDLE.read_bytes())
WITHOUT = "django", "rest_framework", "celery", "psycopg", "torch", "transformers", "trl", "peft", "reasoning_gym"
ISOLATED = f"""
import sys
class Uninstalled:
    def find_spec(name, path, target):
        if name in {WITHOUT}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Uninstalled)
def forbid(event, args):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError(event)
sys.addaudithook(forbid)
from console.cli.main import main
sys.exit(main())
"""


def test_the_command_needs_no_django_database_network_or_torch():
    command = [sys.executable, "-c", ISOLATED, "verify", BUNDLE, "--public-key", PUBLIC_KEY]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr
    assert "Signed by the key you gave" in done.stdout
    assert "passed Saved answers, graded again, agree" in done.stdout
    assert "listed by hash only" in done.stdout


def test_a_closed_pipe_changes_neither_the_status_nor_what_is_said(tmp_path):
    (tmp_path / "changed.zip").write_bytes(zipped(FILES | {"bagit.txt": b"changed"}))
    command = [sys.executable, "-c", ISOLATED, "verify", tmp_path / "changed.zip"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_the_figures_are_recomputed(verify):
    found, claimed = verify(BUNDLE).findings["comparison"], json.loads(FILES["data/comparison.json"])
    assert found["trust"] == "verified"
    assert [found[name] for name in ("verdict", "fixed", "regressed")] == [
        claimed[name] for name in ("verdict", "fixed", "regressed")
    ]


def test_a_version_1_bundle_of_averaged_attempts_still_verifies(verify):
    found = verify(BUNDLE.with_name("bundle-v1-averaged.zip")).findings
    assert found["problems"] == []
    assert [found["comparison"][name] for name in ("verdict", "p_value", "alpha")] == ["inconclusive", 0.0304, 0.025]


def test_the_key_inside_is_untrusted_and_any_other_signer_fails(verify, tmp_path):
    assert "the key inside the bundle, which is untrusted" in verify(BUNDLE, as_json=False).text
    forged = resigned(FILES)
    assert (verify(forged).status, verify(forged).findings["signer"]["trusted"]) == (0, False)
    assert verify(forged, "--public-key", PUBLIC_KEY).named == {"attestation.json": "signature"}
    key = tmp_path / "key.pem"
    key.write_bytes(b"\xef\xbb\xbf" + PUBLIC_KEY.read_bytes().replace(b"\n", b"\r\n"))
    assert verify(BUNDLE, "--public-key", key).findings["signer"]["trusted"]
    for unusable in (BUNDLE, tmp_path / "absent.pem"):
        refused = verify(BUNDLE, "--public-key", unusable)
        assert (refused.status, "as the key" in refused.text) == (2, True)


@pytest.mark.parametrize("path", FILES)
@settings(max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(place=st.floats(0, 1), edit=st.sampled_from(["flip", "insert", "delete", "cut"]), bits=st.integers(1, 255))
def test_any_change_to_any_file_is_named(verify, path, place, edit, bits):
    content = FILES[path]
    at = round(place * (len(content) - 1))
    new = {"flip": bytes([content[at] ^ bits]), "insert": bytes([content[at], bits]), "delete": b"", "cut": b""}[edit]
    verified = verify(zipped(FILES | {path: content[:at] + new + (b"" if edit == "cut" else content[at + 1 :])}))
    assert (verified.status, path in verified.named) == (1, True)


def test_converted_line_ends_are_named_as_the_cause(verify):
    converted = {path: content.replace(b"\n", b"\r\n") for path, content in FILES.items()}
    verified = verify(zipped(converted), as_json=False)
    assert (verified.status, "line ends were converted" in verified.text) == (1, True)


@pytest.mark.parametrize("path", FILES)
def test_a_missing_file_is_named(verify, path):
    verified = verify(zipped({name: content for name, content in FILES.items() if name != path}))
    assert (verified.status, verified.named[path]) == (1, "missing")


@pytest.mark.parametrize("path", ["bag/data/extra.txt", "bag/notes.txt", "beside.txt", "bag/data/\x1b[2Jx"])
def test_an_added_file_is_named(verify, path):
    bundle = zipped({f"bag/{name}": content for name, content in FILES.items()} | {path: b"x"}, prefix="")
    assert verify(bundle).named == {path.removeprefix("bag/"): "added"}
    assert "\x1b" not in verify(bundle, as_json=False).text


def test_mending_the_bags_own_manifests_does_not_hide_a_change_or_a_removal(verify):
    def bagged(payload, omitted):
        digests = {path: digest_blocks([content]) for path, content in payload.items()}
        return zipped(
            payload | tag_files(digests, FILES["attestation.json"], json.loads(FILES["omitted.json"]) | omitted)
        )

    payload, path = (
        {name: content for name, content in FILES.items() if name.startswith("data/")},
        "data/results/baseline.jsonl",
    )
    assert verify(bagged(payload, {})).status == 0
    assert verify(bagged(payload | {path: payload[path].replace(b"passed", b"failed")}, {})).named[path] == "changed"
    del payload[path]
    assert verify(bagged(payload, {path: "pruned"})).named[path] == "missing"


def edited(path, **changes):
    return {path: json.dumps(json.loads(FILES[path]) | changes).encode()}


@pytest.mark.parametrize(
    ("lie", "path", "kind"),
    [
        (edited("data/comparison.json", verdict="regressed"), "data/comparison.json", "figures"),
        (edited("data/comparison.json", interval=[0.5, 0.6]), "data/comparison.json", "figures"),
        (edited("data/comparison.json", best_constant=None), "data/comparison.json", "figures"),
        (
            {"data/results/evaluation.jsonl": FILES["data/results/evaluation.jsonl"].replace(b'"failed"', b'"passed"')},
            "data/comparison.json",
            "figures",
        ),
        ({"data/results/training.jsonl": b""}, "data/results/training.jsonl", "invalid"),
        (
            {"data/results/training.jsonl": FILES["data/results/baseline.jsonl"]},
            "data/results/training.jsonl",
            "invalid",
        ),
        ({"data/results/baseline.jsonl": b"[" * 5000}, "data/results/baseline.jsonl", "invalid"),
        (edited("data/manifest.json", outputs=[]), "data/manifest.json", "invalid"),
        (edited("data/manifest.json", format_version=2), "data/manifest.json", "invalid"),
    ],
)
def test_a_signer_who_lies_is_caught_by_the_rows(verify, lie, path, kind):
    verified = verify(resigned(FILES | lie))
    assert (verified.status, verified.named, verified.findings["comparison"]) == (1, {path: kind}, None)


def test_a_bundle_survives_ordinary_tools(verify, tmp_path):
    shutil.unpack_archive(BUNDLE, tmp_path / "out")
    (bag,) = (tmp_path / "out").iterdir()
    (bag / "data" / ".DS_Store").write_bytes(b"Finder")
    forms = [
        bag.rename(bag.with_name("renamed (1)")),
        tmp_path / "out",
        Path(shutil.make_archive(tmp_path / "folder", "zip", tmp_path / "out")),
        Path(shutil.make_archive(tmp_path / "contents", "zip", tmp_path / "out/renamed (1)")),
        zipped(FILES, "./downloads/bag/", zipfile.ZIP_STORED),
        zipped({path.replace("/", "\\"): content for path, content in FILES.items()}, "bag\\"),
        zipped({f"bag/{path}": content for path, content in FILES.items()} | {"__MACOSX/bag/._bagit.txt": b"x"}, ""),
    ]
    assert [verify(form, "--public-key", PUBLIC_KEY).status for form in forms] == [0] * len(forms)
    assert ".DS_Store" in " ".join(verify(forms[0]).findings["not_checked"])


@pytest.mark.parametrize("path", ["../out.txt", "bag/../../out.txt", "/out.txt", "C:\\out.txt", "bag\\..\\..\\out.txt"])
def test_an_escaping_path_is_refused(verify, path):
    refused = verify(zipped({f"bag/{name}": content for name, content in FILES.items()} | {path: b"x"}, ""))
    assert (refused.status, "leads out of the bundle" in refused.findings["error"]) == (2, True)


def test_a_zip_bomb_is_refused_unread(verify, tmp_path, monkeypatch):
    with zipfile.ZipFile(shutil.copy(BUNDLE, tmp_path / "bomb.zip"), "a") as archive:
        archive.writestr("bomb", b"")
        archive.getinfo("bomb").file_size = 2**40
    monkeypatch.delattr(reader.Bundle, "open")
    refused = verify(tmp_path / "bomb.zip")
    assert (refused.status, "zip bomb" in refused.text) == (2, True)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_what_is_not_a_bundle_gets_status_2(verify, tmp_path):
    with zipfile.ZipFile(shutil.copy(BUNDLE, tmp_path / "twice.zip"), "a") as archive:
        archive.writestr(archive.namelist()[0], b"the other one")
    shutil.unpack_archive(BUNDLE, tmp_path / "linked")
    (next((tmp_path / "linked").iterdir()) / "link").symlink_to(PUBLIC_KEY)
    (tmp_path / "empty").mkdir()
    paths = [tmp_path / name for name in ("twice.zip", "linked", "empty", "absent.zip")]
    others = [
        b"",
        b"text",
        BUNDLE.read_bytes()[:2000],
        zipped({"a.txt": b"a"}),
        zipped(FILES, compression=zipfile.ZIP_BZIP2),
    ]
    assert {verify(each).status for each in (*paths, *others)} == {2}


@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(back=st.integers(1, 3000), bits=st.integers(1, 255))
def test_a_damaged_zip_never_crashes_the_verifier(verify, back, bits):
    damaged = bytearray(BUNDLE.read_bytes())
    damaged[-back] ^= bits
    verified = verify(bytes(damaged))
    assert verified.findings["sound"] == (verified.status == 0)
