"""The suite's task families, from one short command to a pipeline, and the random values that they draw."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

_NAMES = """
album archive atlas backup batch board book budget cache card cart catalog chart class client code contacts copy data
diary draft drawer entry events export fleet folder form games garden goals guests guide habits history ideas index
input items jobs journal labels ledger letter library links list manual map meals members memo menu music names news
notes orders output pages paper parts people photos places plan poem posts prices queue quotes recipe record report
results roster routes rules sales sample scores script shelf songs staff stock story summary survey table tasks team
tickets tips tools topics travel trips users videos visits votes words work
"""
_WORDS = """
acorn amber anchor apple arrow badge bamboo basket beach bear bell berry bird blue boat bread brick bridge brush butter
cabin cake camel candle castle cedar chair cherry cloud clover coffee copper coral corn cotton crane cream crown deer
desert dragon drum eagle earth falcon feather fern field fire fish flame flower forest fox frost garlic ginger glass
gold grape grass green harbor hill honey horse iron island ivory jade kite lake lamp leaf lemon lion mango maple marble
meadow melon milk mint moon moss mouse night oak ocean olive onion orange owl panda peach pearl pepper piano pine plum
pond rabbit rain raven rice river rock rose salt sand shell silk silver snow spring star stone storm sugar sun tiger
tower train tree valley violet water whale wheat willow wind wolf
"""
NAMES, WORDS = _NAMES.split(), _WORDS.split()

HEADER = "item,count,price"


class Draw:
    """Draw all that the instruction says before using `data`, which follows from it.

    So one instruction is one task, and no held-out task has a twin in training with other data.
    """

    def __init__(self, seed: str) -> None:
        self._random = Random(seed)
        self._drawn: list[object] = []

    def name(self) -> str:
        return self._fresh(NAMES)

    def file(self, ending: str = "txt") -> str:
        return f"{self.name()}.{ending}"

    def word(self) -> str:
        return self._fresh(WORDS)

    def number(self, low: int, high: int) -> int:
        self._drawn.append(number := self._random.randint(low, high))
        return number

    @cached_property
    def data(self) -> Random:
        return Random(repr(self._drawn))

    def words(self, least: int, most: int) -> list[str]:
        """Distinct, and none that the instruction names."""
        return self.data.sample([word for word in WORDS if word not in self._drawn], self.data.randint(least, most))

    def _fresh(self, choices: list[str]) -> str:
        self._drawn.append(choice := self._random.choice([each for each in choices if each not in self._drawn]))
        return choice


@dataclass(frozen=True)
class Puzzle:
    """Files are given as their lines. Whatever `after` does not name must stay as it was."""

    instruction: str
    command: str
    before: dict[str, list[str]] = field(default_factory=dict)
    # None for a file that must be gone.
    after: dict[str, list[str] | None] = field(default_factory=dict)


def write_word(draw: Draw) -> Puzzle:
    word, file = draw.word(), draw.file()
    return Puzzle(f"Write the word {word} to {file}.", f"echo {word} > {file}", after={file: [word]})


def copy_file(draw: Draw) -> Puzzle:
    old, new, lines = draw.file(), draw.file(), draw.words(2, 4)
    return Puzzle(f"Copy {old} to {new}.", f"cp {old} {new}", {old: lines}, {new: lines})


def rename_file(draw: Draw) -> Puzzle:
    old, new, lines = draw.file(), draw.file(), draw.words(2, 4)
    return Puzzle(f"Rename {old} to {new}.", f"mv {old} {new}", {old: lines}, {old: None, new: lines})


def delete_file(draw: Draw) -> Puzzle:
    kept, gone = draw.file(), draw.file()
    before = {gone: draw.words(2, 4), kept: draw.words(2, 4)}
    return Puzzle(f"Keep {kept} and delete {gone}.", f"rm {gone}", before, {gone: None})


def append_word(draw: Draw) -> Puzzle:
    word, file, lines = draw.word(), draw.file(), draw.words(2, 4)
    instruction = f"Add the word {word} to the end of {file}."
    return Puzzle(instruction, f"echo {word} >> {file}", {file: lines}, {file: [*lines, word]})


def count_lines(draw: Draw) -> Puzzle:
    old, new, lines = draw.file(), draw.file(), draw.words(3, 40)
    instruction = f"Write the number of lines in {old} to {new}."
    return Puzzle(instruction, f"wc -l < {old} > {new}", {old: lines}, {new: [str(len(lines))]})


def sort_lines(draw: Draw) -> Puzzle:
    old, new, lines = draw.file(), draw.file(), draw.words(8, 14)
    return Puzzle(f"Sort the lines of {old} into {new}.", f"sort {old} > {new}", {old: lines}, {new: sorted(lines)})


def first_lines(draw: Draw) -> Puzzle:
    count, old, new, lines = draw.number(2, 7), draw.file(), draw.file(), draw.words(8, 14)
    instruction = f"Write the first {count} lines of {old} to {new}."
    return Puzzle(instruction, f"head -n {count} {old} > {new}", {old: lines}, {new: lines[:count]})


def join_files(draw: Draw) -> Puzzle:
    first, second, new = draw.file(), draw.file(), draw.file()
    before = {first: draw.words(2, 5), second: draw.words(2, 5)}
    instruction = f"Write {first} and then {second} into {new}."
    return Puzzle(instruction, f"cat {first} {second} > {new}", before, {new: before[first] + before[second]})


def find_lines(draw: Draw) -> Puzzle:
    word, old, new = draw.word(), draw.file(), draw.file()
    lines = [f"{each} {word}" for each in draw.words(2, 4)] + [" ".join(draw.words(2, 2)) for _ in range(6)]
    draw.data.shuffle(lines)
    instruction = f"Write the lines of {old} that contain {word} to {new}."
    return Puzzle(instruction, f"grep {word} {old} > {new}", {old: lines}, {new: [x for x in lines if word in x]})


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
