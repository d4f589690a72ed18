import re

import pytest

from environments.adapters.officeqa.scoring import final_answer, is_right
from environments.adapters.registry import open_environment
from environments.episodes import EnvironmentFailure, Reply, Split
from environments.host.client import HostedEnvironment, play
from tests.adapters.playing import assert_script_passes_and_silence_fails, calling, first, played, results
from tests.support.officeqa import write_officeqa


def researcher(episode):
    """It knows only what the tools show."""
    agency, year = re.search(r"of the (.+) in (\d+)", episode.task.prompt).groups()
    last = episode.messages[-1]["content"]
    if not episode.replies:
        return calling(("search", {"query": f'"{agency}" (outlays', "document": year}))
    if len(episode.replies) == 1:
        document, line = re.search(rf"(treasury\w+)\n(?:\d+: .*\n)?(\d+): .*{agency}", last).groups()
        return calling(("read", {"document": document, "line": int(line)}))
    outlay = re.search(rf"{agency}\D+([\d,]+)", last)[1]
    return Reply(f"I have found it.\n<FINAL_ANSWER>${outlay} million</FINAL_ANSWER>")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_INPUTS", str(tmp_path))
    return write_officeqa(tmp_path / "officeqa")


def opened_tasks():
    return first(open_environment("officeqa", "pro", {}, None), 100)


@pytest.mark.parametrize("name", ["pro", "pro-v2"])
def test_the_tools_lead_to_the_answers_and_every_task_is_held_out(tmp_path, name):
    write_officeqa(tmp_path / "officeqa", name)
    with HostedEnvironment("officeqa", name, inputs=tmp_path) as hosted:
        tasks = first(hosted, 100)
        assert [task.split for task in tasks] == [Split.HELD_OUT] * 21
        assert results(play(hosted, tasks, lambda going: list(map(researcher, going)), 3)) == [("passed", 1.0)] * 21
        assert_script_passes_and_silence_fails(hosted, tasks[:2])


def test_a_wrong_call_is_explained_and_only_documents_can_be_read(folder):
    calls = {
        "no such document": ("read", {"document": "../../officeqa_pro.csv"}),
        "line: Input should be greater": ("read", {"document": "treasury_bulletin_1941_01", "line": 0}),
        "It goes on at line": ("read", {"document": "treasury_bulletin_1941_01.txt"}),
        "It ends at line 139": ("read", {"document": "treasury_bulletin_1941_01", "line": 10**30}),
        "Nothing was found": ("search", {"query": '" * -'}),
        "Invalid JSON": ("search", "{"),
        "no such tool": ("browse", {}),
    }
    with HostedEnvironment("officeqa", "pro") as hosted:
        episode = played(hosted, first(hosted, 1)[0], calling(*calls.values()))
    for wanted, message in zip(calls, episode.messages[2:], strict=True):
        assert wanted in message["content"]
    assert results([episode]) == [("failed", 0.0)]


def test_other_documents_make_other_tasks_and_another_encoding_does_not(folder):
    before, table = opened_tasks(), folder / "officeqa_pro.csv"
    table.write_text(table.read_text(), "utf-8-sig")
    assert opened_tasks() == before
    next(folder.rglob("*.txt")).write_text("Revised.")
    assert not {task.id for task in opened_tasks()} & {task.id for task in before}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("*1942_01.txt", None, "lacks 1 of the documents .* treasury_bulletin_1942_01"),
        ("*1942_01.txt", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("*.csv", None, "officeqa_pro.csv cannot be read"),
        ("*.csv", b"question;answer;source_files\na;b;c", "with commas between them"),
        ("*.csv", b"question,answer,source_files\nWhy?,,a.txt", "Row 2"),
        ("*.csv", b"question,answer,source_files\n\xa3,1,a.txt", "not CSV in UTF-8"),
    ],
)
def test_a_damaged_download_is_refused_and_never_scored(folder, file, content, cause):
    path = next(folder.rglob(file))
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(EnvironmentFailure, match=cause):
        opened_tasks()


@pytest.mark.parametrize(
    ("expected", "reply", "tolerance", "right"),
    [
        ("2,602", "$2602 million in 1940", 0, True),
        ("543 million", "543 billion", 0, False),
        ("543 million", "543,000,000", 0, False),
        ("-12.5", "(12.5)", 0, True),
        ("100", "101", 0, False),
        ("100", "101", 0.01, True),
        ("100", "100 or 101", 0.01, False),
        ("100", "It is\n100", 0, False),
        ("100", "<final_answer>7</final_answer> No.\n<FINAL_ANSWER> 100 </FINAL_ANSWER>", 0, True),
        ("March 1977", "April 1977", 0, False),
        ("[8, 152260]", "[8,152,260]", 0, True),
        ("[8, 152260]", "[152260, 8]", 0, False),
        ("[Massachusetts, 0.866]", "Massachusetts, with a ratio of 0.866", 0, True),
        ("Trust Fund", '"trust fund (TF)"', 0, True),
    ],
)
def test_the_published_rule(expected, reply, tolerance, right):
    assert is_right(expected, final_answer(reply), tolerance) is right
