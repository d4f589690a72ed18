"""Families that one short command solves."""

from environments.harbor.suite.puzzle import Draw, Puzzle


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
