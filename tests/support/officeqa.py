"""A download of OfficeQA in miniature: its files and columns, with invented figures."""

import csv
import json
from random import Random

from environments.adapters.officeqa import BENCHMARKS

AGENCIES = ("Coast Survey", "Mint", "Patent Office", "Forest Service", "Census Office", "Weather Bureau", "Navy")
FILLER = [f"Note {number}. Figures are rounded, and may not add to totals." for number in range(130)]


def write_officeqa(folder, name="pro", years=3):
    benchmark, draw, rows = BENCHMARKS[name], Random(0), []
    documents = (folder / benchmark.documents).parent
    documents.mkdir(parents=True)
    for year in range(1941, 1941 + years):
        stem, outlays = f"treasury_bulletin_{year}_01", {each: f"{draw.randint(3000, 99999):,}" for each in AGENCIES}
        if benchmark.documents.endswith(".json"):
            table = "".join(f"<tr><td>{agency}</td><td>{outlay}</td></tr>" for agency, outlay in outlays.items())
            elements = [{"content": text} for text in (*FILLER, None, f"<table>{table}</table>")]
            (documents / f"{stem}.json").write_text(json.dumps({"document": {"elements": elements}}))
        else:
            table = [f"| {agency} | {outlay} |" for agency, outlay in outlays.items()]
            (documents / f"{stem}.txt").write_text(
                "\n".join([*FILLER, "| Agency | Outlays |", "| --- | --- |", *table])
            )
        for agency, outlay in outlays.items():
            question = f"What were the outlays of the {agency} in {year}, in millions of dollars?"
            rows.append([f"UID{len(rows):04}", question, outlay, "https://example.com/", f"{stem}.txt", "hard"])
    with (folder / benchmark.table).open("w", newline="") as file:
        csv.writer(file).writerows([["uid", "question", "answer", "source_docs", "source_files", "difficulty"], *rows])
    return folder
