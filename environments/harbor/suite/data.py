"""Families that need a pipeline or a small script."""

from collections import Counter

from environments.harbor.suite.puzzle import Draw, Puzzle

HEADER = "item,count,price"


def _table(draw: Draw, items: list[str]) -> tuple[list[tuple[str, int, int]], list[str]]:
    rows = [(item, draw.data.randint(1, 99), draw.data.randint(1, 500)) for item in items]
    return rows, [HEADER, *(",".join(map(str, row)) for row in rows)]


def distinct_lines(draw: Draw) -> Puzzle:
    old, new = draw.file(), draw.file()
    lines = draw.data.choices(draw.words(6, 12), k=30)
    instruction = f"Write each distinct line of {old} once, in alphabetical order, to {new}."
    return Puzzle(instruction, f"sort -u {old} > {new}", {old: lines}, {new: sorted(set(lines))})


def replace_word(draw: Draw) -> Puzzle:
    old, new, file = draw.word(), draw.word(), draw.file()
    lines = [f"{old} {word} {old}" if index % 3 == 0 else word for index, word in enumerate(draw.words(8, 14))]
    after = [line.replace(old, new) for line in lines]
    instruction = f"In {file}, replace every occurrence of {old} with {new}."
    return Puzzle(instruction, f"sed -i 's/{old}/{new}/g' {file}", {file: lines}, {file: after})


def sum_column(draw: Draw) -> Puzzle:
    column, table, new = draw.number(1, 2), draw.file("csv"), draw.file()
    rows, lines = _table(draw, draw.words(10, 30))
    instruction = f"Write the sum of the {HEADER.split(',')[column]} column of {table} to {new}."
    command = f"awk -F, 'NR > 1 {{ sum += ${column + 1} }} END {{ print sum }}' {table} > {new}"
    return Puzzle(instruction, command, {table: lines}, {new: [str(sum(int(row[column]) for row in rows))]})


def filter_rows(draw: Draw) -> Puzzle:
    least, table, new = draw.number(20, 70), draw.file("csv"), draw.file("csv")
    rows, lines = _table(draw, draw.words(15, 30))
    kept = [line for row, line in zip(rows, lines[1:], strict=True) if row[1] > least]
    instruction = f"Write the header of {table} and its rows whose count is above {least} to {new}."
    command = f"awk -F, 'NR == 1 || $2 > {least}' {table} > {new}"
    return Puzzle(instruction, command, {table: lines}, {new: [HEADER, *kept]})


def move_logs(draw: Draw) -> Puzzle:
    source, target = draw.name(), draw.name()
    before = {f"{source}/{word}.{'log' if index % 2 else 'txt'}": [word] for index, word in enumerate(draw.words(5, 9))}
    logs = [path for path in before if path.endswith(".log")]
    moved = {target + path.removeprefix(source): before[path] for path in logs}
    instruction = f"Move the .log files in the folder {source} to a new folder {target} beside it."
    return Puzzle(
        instruction, f"mkdir {target} && mv {source}/*.log {target}", before, {**dict.fromkeys(logs), **moved}
    )


def group_totals(draw: Draw) -> Puzzle:
    table, new = draw.file("csv"), draw.file("csv")
    rows, lines = _table(draw, draw.data.choices(draw.words(4, 8), k=60))
    totals = Counter[str]()
    for item, count, price in rows:
        totals[item] += count * price
    instruction = (
        f"For each item in {table}, add up count times price over its rows. "
        f"Write one line item,total for each to {new}, in alphabetical order and with no header."
    )
    program = """NR > 1 { sum[$1] += $2 * $3 } END { for (item in sum) print item "," sum[item] }"""
    after = [f"{item},{total}" for item, total in sorted(totals.items())]
    return Puzzle(instruction, f"awk -F, '{program}' {table} | sort > {new}", {table: lines}, {new: after})


def look_up(draw: Draw) -> Puzzle:
    wanted, table, new, items = draw.file(), draw.file("csv"), draw.file(), draw.words(30, 50)
    rows, lines = _table(draw, items)
    chosen = draw.data.sample(rows, 8)
    instruction = f"{wanted} lists some items of {table}. Write their prices to {new}, one a line, in the list's order."
    command = f"awk -F, 'NR == FNR {{ price[$1] = $3; next }} {{ print price[$1] }}' {table} {wanted} > {new}"
    before = {table: lines, wanted: [item for item, _, _ in chosen]}
    return Puzzle(instruction, command, before, {new: [str(price) for _, _, price in chosen]})


def commonest_word(draw: Draw) -> Puzzle:
    old, new, words = draw.file(), draw.file(), draw.words(10, 15)
    text = [draw.data.choice([word, word.title()]) for times, word in enumerate(words, 3) for _ in range(times)]
    draw.data.shuffle(text)
    lines = [" ".join(text[start : start + 9]) for start in range(0, len(text), 9)]
    instruction = f"Which word is most frequent in {old}, whatever its case? Write it to {new}, in lower case."
    command = f"tr 'A-Z ' 'a-z\\n' < {old} | sort | uniq -c | sort -rn | awk 'NR == 1 {{ print $2 }}' > {new}"
    return Puzzle(instruction, command, {old: lines}, {new: [words[-1]]})


def count_errors(draw: Draw) -> Puzzle:
    folder, new = draw.name(), draw.file()
    before = {
        f"{folder}/{draw.data.choice(['', 'old/', 'old/2020/'])}{word}.{'log' if index % 3 else 'txt'}": [
            f"{draw.data.choice(['ERROR', 'INFO', 'INFO no ERROR in'])} {each}" for each in draw.words(5, 20)
        ]
        for index, word in enumerate(draw.words(6, 10))
    }
    errors = sum(line.startswith("ERROR") for path, lines in before.items() if path.endswith(".log") for line in lines)
    instruction = f"Count the lines that begin with ERROR in all .log files under {folder}. Write the number to {new}."
    command = f"find {folder} -name '*.log' -exec cat {{}} + | grep -c '^ERROR' > {new}"
    return Puzzle(instruction, command, before, {new: [str(errors)]})
