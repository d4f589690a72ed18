"""Generated errands on the desktop: how it starts, how it must end, and actions that get it there."""

from dataclasses import dataclass, replace
from random import Random

from environments.adapters.desktop.session import BUTTONS, FILE_NAME, LAUNCHERS, NEW_NAME, TEXT, Box, row

TOPICS = ("budget", "travel", "garden", "recipe", "meeting", "report", "letter", "course", "poster", "survey")
STAGES = ("draft", "notes", "plan", "ideas", "backup", "summary", "review", "costs")
VERBS = ("buy", "check", "move", "order", "paint", "return", "sort", "pack")
THINGS = ("the boxes", "the chairs", "the tickets", "the books", "the keys", "the maps", "the lamps", "the cups")
SWITCHES = ("Bluetooth", "Dark mode", "Location", "Notifications", "Screen lock", "Sounds", "Updates", "Night light")


@dataclass(frozen=True)
class State:
    files: dict[str, str]
    settings: dict[str, bool]

    def with_file(self, name: str, text: str) -> "State":
        return replace(self, files=self.files | {name: text})

    def without(self, name: str) -> "State":
        return replace(self, files={other: text for other, text in self.files.items() if other != name})

    def is_like(self, other: "State") -> bool:
        """Blank lines, and spaces around a line, cannot be seen."""
        return self.settings == other.settings and self._lines() == other._lines()

    def _lines(self) -> dict[str, list[str]]:
        return {name: list(filter(None, map(str.strip, text.splitlines()))) for name, text in self.files.items()}


@dataclass(frozen=True)
class Errand:
    instruction: str
    before: State
    after: State
    actions: list[str]


def _click(box: Box) -> str:
    return f"click {box.x + box.width // 2} {box.y + box.height // 2}"


def _choosing(state: State, name: str) -> list[str]:
    return [_click(LAUNCHERS["Files"]), _click(row(sorted(state.files).index(name)))]


def _saving(name: str, text: str) -> list[str]:
    named = [_click(LAUNCHERS["Editor"]), _click(FILE_NAME), f"type {name}"]
    return [*named, _click(TEXT), f"type {text}", _click(BUTTONS["Save"])]


def _line(draw: Random) -> str:
    return f"{draw.choice(VERBS)} {draw.choice(THINGS)}"


def delete(draw: Random, state: State, name: str, unused: str) -> Errand:
    actions = [*_choosing(state, name), _click(BUTTONS["Delete"])]
    return Errand(f'Delete the file "{name}".', state, state.without(name), actions)


def rename(draw: Random, state: State, name: str, unused: str) -> Errand:
    after = state.without(name).with_file(unused, state.files[name])
    actions = [*_choosing(state, name), _click(NEW_NAME), f"type {unused}", _click(BUTTONS["Rename"])]
    return Errand(f'Rename the file "{name}" to "{unused}".', state, after, actions)


def create(draw: Random, state: State, name: str, unused: str) -> Errand:
    line = _line(draw)
    return Errand(
        f'Save a file "{unused}" that says "{line}".', state, state.with_file(unused, line), _saving(unused, line)
    )


def append(draw: Random, state: State, name: str, unused: str) -> Errand:
    line = _line(draw)
    actions = [*_choosing(state, name), _click(BUTTONS["Open"]), _click(TEXT), f"type {line}", _click(BUTTONS["Save"])]
    after = state.with_file(name, state.files[name] + line)
    return Errand(f'Add the line "{line}" at the end of the file "{name}".', state, after, actions)


def copy_code(draw: Random, state: State, name: str, unused: str) -> Errand:
    """The code is only on the screen."""
    code = str(draw.randint(1000, 9999))
    state = state.with_file(name, f"{state.files[name]}door code {code}\n")
    actions = [*_choosing(state, name), _click(BUTTONS["Open"]), *_saving(unused, code)]
    instruction = f'The file "{name}" has a door code. Save only that number as a new file "{unused}".'
    return Errand(instruction, state, state.with_file(unused, code), actions)


def switch(draw: Random, state: State, name: str, unused: str) -> Errand:
    changes = {each: not state.settings[each] for each in draw.sample(list(state.settings), 2)}
    wanted = " and ".join(f'"{each}" {"on" if on else "off"}' for each, on in changes.items())
    ticks = [_click(row(list(state.settings).index(each))) for each in changes]
    actions = [_click(LAUNCHERS["Settings"]), *ticks, _click(BUTTONS["Apply"])]
    return Errand(f"In the settings, turn {wanted}.", state, replace(state, settings=state.settings | changes), actions)


KINDS = (delete, rename, create, append, copy_code, switch)


def errand_at(seed: int) -> Errand:
    draw = Random(seed)
    unused, *names = draw.sample([f"{topic}-{stage}.txt" for topic in TOPICS for stage in STAGES], draw.randint(5, 8))
    files = {name: "".join(f"{_line(draw)}\n" for _ in range(draw.randint(1, 3))) for name in names}
    settings = {name: draw.random() < 0.5 for name in draw.sample(SWITCHES, 6)}
    return draw.choice(KINDS)(draw, State(files, settings), names[0], unused)
