"""Reading task folders, which runs nothing."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from environments.harbor.dockerfile import read_dockerfile
from environments.harbor.folders import read_task, task_folders
from environments.harbor.task import File, Unsupported
from tests.harbor.builders import TASK, read, task, write

DOCKERFILE = "environment/Dockerfile"
CONTEXT = {path: File(content=b"") for path in ("a.txt", "b.csv", "data/c.txt", "data/deep/d.txt")}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"task.toml": '[[steps]]\nname = "one"'}, "no steps/one/instruction.md"),
        ({"task.toml": "[environment]\ngpus = 1"}, "a GPU"),
        ({"task.toml": "[environment]\nos = 'Windows'"}, "other than Linux"),
        ({"task.toml": "[agent]\ntimeout_sec = 'soon'"}, "agent.timeout_sec is wrong"),
        ({"task.toml": "[agent"}, "not TOML"),
        ({"task.toml": None}, "no task.toml"),
        ({DOCKERFILE: "FROM a\nCOPY ../tests /tests"}, "copies ../tests"),
        ({"solution/solve.sh": None}, "no solution/solve.sh"),
        ({"tests/test.sh": None}, "no tests/test.sh"),
        ({"instruction.md": "<!-- canary -->\n"}, "is empty"),
        ({"instruction.md": "Copy.".encode("utf-16")}, "not UTF-8"),
    ],
)
def test_what_cannot_be_used_gets_a_reason(tmp_path, changes, reason):
    with pytest.raises(Unsupported, match=reason):
        read(tmp_path, changes)


@pytest.mark.parametrize(
    ("changes", "need"),
    [
        ({"task.toml": '[[environment.mcp_servers]]\nname = "m"'}, "MCP servers that keep running"),
        ({"task.toml": "[verifier]\nenvironment_mode = 'separate'"}, "a separate verifier"),
        ({"task.toml": "[verifier.env]\nKEY = '${JUDGE_KEY}'"}, "the secret JUDGE_KEY"),
        ({"task.toml": "[agent]\nuser = 'dev'"}, "a user other than root"),
        ({"environment/docker-compose.yaml": "services: {}"}, "several containers (Docker Compose)"),
        ({DOCKERFILE: 'FROM a\nENTRYPOINT ["/serve"]'}, "a running service (an ENTRYPOINT)"),
        ({DOCKERFILE: "FROM a\nADD in.txt /"}, "a builder for its ADD line"),
    ],
)
def test_what_bubblewrap_lacks_is_named(tmp_path, changes, need):
    assert read(tmp_path, changes).needs == [need]


@pytest.mark.parametrize(
    ("toml", "agent", "tests"),
    [
        ("", ["*"], ["*"]),
        ("[environment]\nallow_internet = false", [], []),
        ("[agent]\nnetwork_mode = 'no-network'", [], ["*"]),
        ("[environment]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['a.example']", ["a.example"], ["a.example"]),
    ],
)
def test_each_phase_has_the_hosts_that_it_declares(tmp_path, toml, agent, tests):
    found = read_task(write(tmp_path, task({"task.toml": toml})), tmp_path, "copy")
    assert (found.solution.hosts, found.tests.hosts, found.networked) == (agent, tests, bool(tests))


def test_a_folder_saved_on_windows_is_the_same_task(tmp_path):
    scripts = {path: text for path, text in TASK.items() if path != "environment/in.txt"}
    windows = {path: "\ufeff" + text.replace("\n", "\r\n") for path, text in scripts.items()}
    saved, clean = read(tmp_path / "a", windows | {"tests/.DS_Store": "x"}), read(tmp_path / "b")
    assert saved.model_dump(exclude={"folder"}) == clean.model_dump(exclude={"folder"})
    # Docker reads either kind of line end.
    assert [path for path, file in saved.folder.items() if file != clean.folder[path]] == [DOCKERFILE]


def test_a_task_gets_defaults_and_never_the_workers_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("MODE", "the worker's")
    toml = "[environment]\nworkdir = '/srv'\nenv = { MODE = '${MODE:-fast}' }\n[verifier]\ntimeout_sec = 5"
    found = read(tmp_path, {"task.toml": toml, "instruction.md": "# harbor-canary 1\n\nDo it.\n", DOCKERFILE: None})
    assert (found.env, found.instruction, found.tests.seconds) == ({"MODE": "fast"}, "Do it.", 5)
    assert (list(found.files), found.command) == (["/srv/in.txt"], "cp in.txt out.txt")


def test_links_are_followed_only_within_the_source(tmp_path):
    root = write(tmp_path / "source", task(name="a") | {"common.txt": b"ours"})
    (tmp_path / "outside.txt").write_text("the worker's")
    link = root / "a/tests/link"
    link.symlink_to("../../common.txt")
    assert read_task(root / "a", root, "a").tests.files["link"].content == b"ours"
    for target, reason in ((tmp_path / "outside.txt", "leads out"), (".", "in a circle")):
        link.unlink()
        link.symlink_to(target)
        with pytest.raises(Unsupported, match=reason):
            read_task(root / "a", root, "a")


def test_tasks_are_found_at_any_depth_but_not_inside_one_another(tmp_path):
    files = task(name="b/deep") | task({"task.toml": None}, "a") | task(name="a/tests/x") | task(name="__MACOSX/a")
    assert list(task_folders(write(tmp_path, files))) == [tmp_path / "a", tmp_path / "b/deep"]


@pytest.mark.parametrize(
    ("lines", "paths"),
    [
        ("COPY a.txt /app/new.txt", ["/app/new.txt"]),
        ("WORKDIR /w\ncopy a.txt \\\n  # why\n  b.csv ./", ["/w/a.txt", "/w/b.csv"]),
        ("WORKDIR /w\nWORKDIR x\nCOPY a.txt /w", ["/w/a.txt"]),
        ('COPY ["data", "/my data"]', ["/my data/c.txt", "/my data/deep/d.txt"]),
        ("COPY *.txt data/*.txt /in/", ["/in/a.txt", "/in/c.txt"]),
        ("WORKDIR /w\nCOPY . .", [f"/w/{path}" for path in CONTEXT]),
    ],
)
def test_copies_land_where_docker_would_put_them(lines, paths):
    image = read_dockerfile(f"FROM debian\n{lines}", CONTEXT)
    assert (list(image.files), image.base, image.needs_building) == (paths, "debian", False)


@pytest.mark.parametrize(
    "line", ["RUN true", "COPY --chmod=755 a.txt /", "ENV PATH=/x:$PATH", "FROM b", "RUN <<END\nUSER nobody\nEND"]
)
def test_anything_more_needs_building(line):
    image = read_dockerfile(f"FROM debian\n{line}\nWORKDIR /w\n", CONTEXT)
    assert (image.needs_building, image.workdir) == (True, "/w")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["\nCOPY", "\nENV", "\nWORKDIR", *" ='\"[]\\*/", " a.txt", " data", "..", " ."])))
def test_no_dockerfile_places_a_file_by_a_path_that_climbs(pieces):
    try:
        image = read_dockerfile("FROM debian\nWORKDIR /w" + "".join(pieces), CONTEXT)
    except Unsupported as reason:
        assert "not in the environment folder" in str(reason)
    else:
        assert all(path.startswith("/") and ".." not in path.split("/") for path in image.files)
