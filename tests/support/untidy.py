"""Questions and answers, saved as people really save them. Each file imports as exactly the pairs it was made of."""

import csv
import io

from openpyxl import Workbook


def untidy_rows(pairs):
    """A title, an empty first column, shouting headers, stray spaces, empty rows and a repeated task."""
    rows = [
        ["Questions for the new hires"],
        ["Compiled in März, do not edit"],
        [],
        [None, " QUESTION ", "Answer", "Topic"],
    ]
    for number, (question, answer) in enumerate([*pairs, pairs[0]]):
        rows.append([None, f"{question}\N{NO-BREAK SPACE}" if number % 3 else f"  {question}", answer, "café"])
        rows += [[]] * (number % 7 == 3)
    return rows


def untidy_workbook(pairs):
    return workbook({"Read me": [["The questions are on the next sheet."]], "Quiz": untidy_rows(pairs)})


def untidy_csv(pairs):
    """As a European Excel saves “CSV UTF-8”: semicolons, a BOM, CRLF, and every row padded to one width."""
    return delimited([[*row, *[None] * (5 - len(row))] for row in untidy_rows(pairs)], ";").encode("utf-8-sig")


def delimited(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **dialect).writerows(rows)
    return text.getvalue()


def workbook(sheets, formats=None, merged=()):
    """`formats` gives cells of the last sheet, such as B2, a number format. `merged` has ranges of it."""
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for cell, number_format in (formats or {}).items():
        sheet[cell].number_format = number_format
    for cells in merged:
        sheet.merge_cells(cells)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()
