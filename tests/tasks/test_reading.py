"""A file gives the same tasks as a clean one, or a message that names the row and the cause."""

import csv
import gzip
import io
import json
import zipfile
from datetime import date, datetime, time, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.untidy import delimited, untidy_csv, untidy_workbook, workbook
from tests.tasks.files import as_csv, json_lines, pairs_in, parquet, read, sums, tasks_in

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
PAIRS = [
    ("Which agent is Bond?", "007"),
    ('Translate "café", please; briefly.', "coffee"),
    ("First line,\nsecond line?", "3.5"),
    ("Is “none” a word — or NA?", "NA"),
    ("What costs 5 €?", "-12"),
]
ROWS = [("question", "answer"), *PAIRS]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CLEAN = delimited(ROWS, lineterminator="\n")
COLUMNS = {name: [record[name] for record in RECORDS] for name in ROWS[0]}
SAME = {
    "semicolons": delimited(ROWS, ";"),
    "tabs": delimited(ROWS, "\t"),
    "bars": delimited(ROWS, "|"),
    "CRLF inside cells too": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": delimited(ROWS, "\t").encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "sep line": "sep=;\r\n" + delimited(ROWS, ";"),
    "titles": 'Questions\n"Made in May, 2026",\nAuthor,Someone\n\n' + CLEAN,
    "a title with the other delimiter": "Quiz, part one, final\n" + delimited(ROWS, ";"),
    "empty rows": delimited([(), *ROWS[:2], ("", ""), (" ",), *ROWS[2:], (), ()]),
    "header case": delimited([(" QUESTION", "Answer:"), *PAIRS]),
    "repeated header": delimited([*ROWS[:3], ROWS[0], *ROWS[3:]]),
    "no header": delimited(PAIRS),
    "trailing delimiters": delimited([(*row, "", "") for row in ROWS]),
    "index column": delimited([(number - 1 if number else "", *row) for number, row in enumerate(ROWS)]),
    "column order": delimited([row[::-1] for row in ROWS]),
    "spaces around quotes": delimited(ROWS, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "no-break spaces": delimited([[f"\u00a0{cell.replace(' ', chr(160))} \u200b" for cell in row] for row in ROWS]),
    "kept as text for Excel": CLEAN.replace("007", '="007"'),
    "decimal commas": delimited(ROWS, ";").replace("3.5", "3,5"),
    "copied from a chat": f"```csv\n{CLEAN}```\n",
    "padded with NUL": CLEAN.replace("007", "007\0"),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON Lines": json_lines(RECORDS),
    "JSON Lines from PowerShell": json_lines(RECORDS).replace("\n", "\r\n\r\n").encode("utf-16"),
    "JSON Lines with numbers": json_lines(RECORDS).replace('"3.5"', "3.5").replace('"-12"', "-12.0"),
    "JSON Lines with a comment": "// Exported in May\n" + json_lines(RECORDS),
    "JSON from jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "JSON": json.dumps(RECORDS, indent=1),
    "JSON under a key": json.dumps({"version": 1, "questions": RECORDS}),
    "JSON by id": json.dumps(dict(enumerate(RECORDS))),
    "JSON columns": json.dumps(COLUMNS),
    "JSON from pandas": json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()}),
    "JSON rows": json.dumps({"columns": ROWS[0], "data": PAIRS}),
    "Parquet": parquet(RECORDS),
    "xlsx": workbook({"Sheet1": ROWS}),
    "xlsx with numbers": workbook(
        {
            "Notes": [["Ask me"]],
            "Quiz": [ROWS[0], *zip(COLUMNS["question"], [7, "coffee", 3.5, "NA", -12], strict=True)],
        },
        {"B2": "000"},
    ),
}


def bomb():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", b" " * 40 * 2**20)
    return file.getvalue()


REFUSED = {
    "unquoted comma": ("question,answer\nA?,1\nWhat is 1,000?,2\n", "Row 3 has 3 cells, and the header has 2"),
    "unquoted comma, padded": ("question,answer,\nA?,1,\nWhat is 1,000?,2,\n", "Row 3 has 3 cells"),
    "open quote": ('question,answer\nA?,1\n"B?,2\nC?,3\n', "Row 3 has a cell that opens with a quote"),
    "no answer": ('question,answer\n"A\nB?",1\n\nC?,\n', "Row 4 has no answer in the column answer"),
    "no prompt": ("question,answer\nA?,1\n,2\n", "Row 3 has no prompt in the column question"),
    "a formula's error": ("question,answer\nA?,1\nB?,#DIV/0!\n", "Row 3 has the spreadsheet error #DIV/0!"),
    "a figure in the question": ("question,answer\nWhat is in ![it](a.png) here?,1\n", "Row 2 has an image"),
    "rounded by Excel": ("question,answer\nA?,1.23457E+15\n", "Row 2 has the answer 1.23457E+15"),
    "1/2 made a date": (workbook({"S": [ROWS[0], ("A?", date(2026, 1, 2))]}, {"B2": "d-mmm"}), "Row 2 has a date"),
    "thousands or decimals": ("question;answer\nA?;1,234\n", "Row 2 has the answer “1,234”, where the comma may"),
    "thousands with a point": ("question;answer\nA?;12.500\n", "“12.500”, where the point may"),
    "Polish": ("question,answer\nIle nóg ma pszczoła?,6\n".encode("cp1250"), "Line 2 is not UTF-8"),
    "Windows-1252": (CLEAN.encode("cp1252"), "Line 3 is not UTF-8 text. Save the file as UTF-8 (in Excel"),
    "an old Mac": ("question,answer\ncafé?,1\n".encode("mac_roman"), "Line 2 is not UTF-8"),
    "a column about the answer": ("question,answer_type,value\nA?,int,5\n", "No column is named like an answer"),
    "both marks": ("question;answer\nA?;1.5\nB?;2,5\n", "Row 3 has the answer “2,5”, while other answers"),
    "two answers": ("question,answer,Answer\nA?,1,2\n", "Two columns are named answer"),
    "unknown columns": ("x,y,z\nfoo,bar,baz\n", "No column is named like a prompt"),
    "unknown split": ("question,answer,split\nA?,1,test\nB?,2,tarin\n", "Row 3 has the split “tarin”"),
    "damaged UTF-8": ("question,answer\ncafé?,1\n".encode() + b"caf\xe9,2\n", "Line 3 is not UTF-8"),
    "Cyrillic": ("question,answer\nСколько?,1\n".encode("cp1251"), "Line 2 is not UTF-8"),
    "bad line": ('{"question": "A?", "answer": 1}\n{"question": "B?",\n{"question": "C?"}\n', "Line 2 is not JSON"),
    "bad JSON": ('[\n{"question": "A?"},\n]', "line 3, column 1"),
    "deep JSON": ("[" * 100_000, "nested too deeply"),
    "not objects": ('["a", "b"]', "Item 1 is not an object"),
    "huge cell": (f"question,answer\nA?,1\n{'x' * 2_000_001},2\n", "and the limit is 2,000,000"),
    "two sheets": (workbook({"May": ROWS, "June": ROWS}), "Several sheets hold tasks: “May”, “June”"),
    "zip bomb": (bomb(), "unpacks to 40 MiB"),
    "cut xlsx": (workbook({"S": ROWS})[:-200], "damaged or cut short"),
    "cut Parquet": (parquet(RECORDS)[:-20], "damaged or cut short"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], "damaged or cut short"),
    "xls": (b"\xd0\xcf\x11\xe0" + bytes(600), "old .xls"),
    "LFS": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "empty": ("", "no rows"),
    "only a header": ("question,answer\n", "no rows"),
}


@pytest.mark.parametrize("name", SAME)
def test_an_untidy_file_gives_the_tasks_of_a_clean_one(name):
    assert pairs_in(SAME[name]) == PAIRS
    # These two differ in what a reward function is given: the columns' names, and the answers' types.
    assert name in ("no header", "JSON Lines with numbers") or read(SAME[name]).content == read(CLEAN).content


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_named(name):
    content, message = REFUSED[name]
    imported = read(content)
    assert message in imported.report.error
    assert not imported.content


@pytest.mark.parametrize("save", [untidy_workbook, untidy_csv])
def test_everything_at_once(save):
    assert pairs_in(save(sums(range(30)))) == sums(range(30))


@pytest.mark.parametrize(
    ("name", "options", "pairs"),
    [
        ("no answer", {"skip_bad_rows": True}, [("A\nB?", "1")]),
        ("bad line", {"skip_bad_rows": True}, [("A?", "1")]),
        ("thousands or decimals", {"decimal_mark": "comma"}, [("A?", "1.234")]),
        ("thousands or decimals", {"decimal_mark": "point"}, [("A?", "1,234")]),
        ("two answers", {"answer": "answer__2"}, [("A?", "2")]),
        ("unknown columns", {"prompt": ["Z", "x"], "answer": ""}, [("baz\n\nfoo", "")]),
        ("Cyrillic", {"encoding": "cp1251"}, [("Сколько?", "1")]),
        ("Windows-1252", {"encoding": "cp1252"}, PAIRS),
        ("two sheets", {"sheet": "june"}, PAIRS),
    ],
)
def test_an_option_settles_it(name, options, pairs):
    assert pairs_in(REFUSED[name][0], **options) == pairs


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (42.0, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (123456789012345, "General", "123456789012345"),
        (2.5, '"$"#,##0.00', "2.50"),
        (3.14159, "0.00", "3.14"),
        (-2.675, "0.00;[Red]-0.00", "-2.68"),
        (1234.5, "#,##0.0#", "1234.5"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (5, '0 "m2"', "5 m2"),
        (6.022e23, "0.00E+00", "6.02E+23"),
        (12345, "000\\-0000", "001-2345"),
        (1 / 3, "0%", "33%"),
        (0.125, "0.0%", "12.5%"),
        (1.5, "# ?/?", "1 1/2"),
        (0.5, "# ?/8", "4/8"),
        (time(14, 30), "h:mm", "14:30"),
        (time(14, 30), "[$-409]h:mm\\ AM/PM;@", "2:30 PM"),
        (time(0, 3, 7, 500_000), "mm:ss.0", "03:07.5"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
        (date(1977, 3, 1), "mmm yyyy", "Mar 1977"),
        (date(1977, 3, 1), "mm/yyyy", "03/1977"),
        (date(1969, 7, 20), 'dddd", "mmmm d, yyyy', "Sunday, July 20, 1969"),
        (datetime(2026, 2, 1, 9, 5), "m/d/yy h:mm", "2026-02-01 9:05"),
        ("2,5", "@", "2,5"),
        (1 / 3, "General", "0.333333333333333"),
        (-0.001, "0.00", "0.00"),
        (-5.25, "0.00;(0.0)", "-5.3"),
        (0, '"Yes";"Yes";"No"', "No"),
        (0, '0.00;-0.00;"-"', "0"),
        (1500, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "1.5K"),
        (15, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "15"),
        (2125551234, "[<=9999999]###-####;(###) ###-####", "(212) 555-1234"),
        (3, '"Q"0', "Q3"),
        (12.5, '"CHF "0.00', "12.50"),
        (12, '0 "a;b"', "12 a;b"),
        (0.07, "0%", "7%"),
        (0.75, "# ?/?", "3/4"),
        (date(2026, 2, 1), "dd/mm/yyyy", "2026-02-01"),
        (True, "General", "true"),
        ("a_x000D_\nb", "@", "a\nb"),
    ],
)
def test_an_excel_cell_is_what_its_author_saw(value, number_format, text):
    assert pairs_in(workbook({"S": [ROWS[0], ("A?", value)]}, {"B2": number_format})) == [("A?", text)]


def test_a_text_cell_with_a_comma_changes_no_number_beside_it():
    content = workbook({"S": [ROWS[0], ("A?", "2,5"), ("B?", 1.234), ("C?", 0.5)]})
    assert pairs_in(content) == [("A?", "2,5"), ("B?", "1.234"), ("C?", "0.5")]


@pytest.mark.parametrize("reader", ["parquet", "workbook"])
def test_one_value_repeated_in_every_row_counts_in_full(reader, monkeypatch):
    monkeypatch.setattr(f"environments.task_sets.readers.{reader}.MAX_UNPACKED_MIB", 1)
    long = "x" * 30_000
    content = parquet([{"question": long}] * 50) if reader == "parquet" else workbook({"S": [(long,)] * 50})
    assert "1 MiB" in read(content).report.error


def test_an_answer_that_may_mean_missing_is_kept_and_pointed_out():
    assert any("Row 5 has the answer “NA”" in note for note in read(CLEAN).report.notes)


def test_a_first_row_like_the_others_is_not_a_header():
    assert len(pairs_in("Capital of France,Paris\nCapital of Italy,Rome\n")) == 2


def test_unquoted_tsv_keeps_its_quotes():
    assert pairs_in('question\tanswer\n"Hi" in French?\tSalut\n') == [('"Hi" in French?', "Salut")]


def test_a_long_document_is_one_task():
    assert pairs_in(as_csv([("word " * 100_000 + "?", "1")]))[0][0].count("word") == 100_000


@quick
@given(st.lists(st.text('ab ,;\t|"\né', min_size=1), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_any_cells_survive_any_delimiter(texts, delimiter):
    pairs = [(f"{number}{text}?", f"x{text}x") for number, text in enumerate(texts)]
    assert pairs_in(delimited([ROWS[0], *pairs], delimiter)) == pairs


@quick
@given(
    st.sampled_from(["CR", "JSON from jq", "JSON columns", "Parquet", "xlsx", "UTF-16"]), st.integers(0), st.binary()
)
def test_a_damaged_file_never_crashes(name, place, damage):
    content = SAME[name].encode() if isinstance(SAME[name], str) else SAME[name]
    place %= len(content)
    report = read(content[:place] + damage + content[place + len(damage) :]).report
    assert report.error or report.tasks


SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}
REPLIED = {"role": "assistant", "content": "4"}


@pytest.mark.parametrize(
    "content",
    [
        json_lines([{"messages": [SYSTEM, ASKED, REPLIED]}]),
        json_lines([{"prompt": [SYSTEM, ASKED], "answer": "4"}]),
        json_lines([{"system": "Be brief.", "question": "2+2?", "answer": "4"}]),
        json_lines(
            [
                {
                    "system": "Be brief.",
                    "conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}],
                }
            ]
        ),
        delimited([("messages", "answer"), (json.dumps([SYSTEM, ASKED]), 4)]),
        delimited([("messages",), (repr([SYSTEM, ASKED, REPLIED]),)]),
        delimited([("messages",), (repr([SYSTEM, ASKED, REPLIED]).replace("}, ", "}\n "),)]),
    ],
)
def test_chat_messages_are_kept_without_the_last_reply(content):
    assert tasks_in(content) == [{"prompt": "2+2?", "messages": [SYSTEM, ASKED], "answer": "4", "split": "held_out"}]


LABELS = {"huggingface": json.dumps({"info": {"features": {"answer": {"names": ["A", "B", "C"]}}}})}
LISTED = {"question": "Sky?", "choices": ["red", "blue", "green"]}
SKY = "Sky?\n\nA. red\nB. blue\nC. green"


@pytest.mark.parametrize(
    ("content", "prompt", "answer", "grader"),
    [
        (json_lines([{"question": "Eggs?", "answer": "3 * 4 = 12\n#### 12"}]), "Eggs?", "12", "numeric"),
        (json_lines([{"instruction": "Add.", "input": "1, 2", "output": "three"}]), "Add.\n\n1, 2", "three", "exact"),
        (json_lines([{"problem": "Half?", "solution": "So.", "answer": "\\frac12"}]), "Half?", "\\frac12", "math"),
        (json_lines([{"prompt": [ASKED], "reward_model": {"ground_truth": "4"}}]), "2+2?", "4", "numeric"),
        (
            json_lines([{"context": "It is.", "question": "Is it?", "answers": {"text": ["y", "y"]}}]),
            "It is.\n\nIs it?",
            "y",
            "exact",
        ),
        (parquet([LISTED | {"answer": 1}], LABELS), SKY, "B", "choice"),
        (json_lines([LISTED | {"answer": "Blue"}]), SKY, "B", "choice"),
        (json_lines([LISTED | {"answer": 0}]), SKY, "A", "choice"),
        ("Question,A,B,C,Correct answer\nSky?,red,blue,green,b\n", SKY, "B", "choice"),
        ("question,choices,answer\nSky?,['red' 'blue' 'green'],blue\n", SKY, "B", "choice"),
        ("Frage;Antwort\nWie weit?;2,5 km\n", "Wie weit?", "2.5 km", "numeric"),
        ("| question | answer |\n|---|---|\n| Bond? | 007 |\n", "Bond?", "007", "exact"),
        ("ID,Question (English),Model answer\n1,Bond?,007\n", "Bond?", "007", "exact"),
    ],
)
def test_well_known_layouts_need_no_options(content, prompt, answer, grader):
    assert pairs_in(content) == [(prompt, answer)]
    assert read(content).report.grader["parts"][0]["kind"] == grader


def test_a_choice_by_number_is_not_guessed():
    content = json_lines([LISTED | {"answer": 1}])
    assert read(content).report.option == "answer_form"
    assert [pairs_in(content, answer_form=form)[0][1] for form in ("from_0", "from_1")] == ["B", "A"]


def test_other_columns_are_kept_with_their_types():
    [task] = tasks_in(json_lines([{"Question": "A?", "Target": 1, "Test Cases": [[1, 2.5]], "note": float("nan")}]))
    assert task["columns"] == {"target": 1, "test_cases": [[1, 2.5]], "note": None}


@pytest.mark.parametrize(("answer", "text"), [(12, "12"), (12.0, "12"), (True, "true"), ([3], "3")])
def test_the_answer_keeps_its_type_and_code_its_indentation(answer, text):
    [task] = tasks_in(json_lines([{"prompt": "A?", "answer": answer, "tests": "    return 1\n"}]))
    assert (task["answer"], task["columns"]) == (text, {"answer": answer, "tests": "    return 1\n"})
    assert type(task["columns"]["answer"]) is type(answer)
