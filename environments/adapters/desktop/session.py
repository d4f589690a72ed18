"""An X server, and a desktop on it with a file manager, an editor and settings. It runs in a sandbox.

It imports none of Heldout. Each line of input is an action for xdotool, and is answered once the screen is drawn.
"""

import base64
import io
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

SIZE = 512, 384
DOCUMENTS, SETTINGS = Path("/tmp/Documents"), Path("/tmp/.config/settings.json")
MOST_FILES = 9
BACKGROUND, PANEL = "#35608c", "#22262b"


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


# Places are fixed, so that the scripted player needs to know nothing of fonts.
WINDOW = Box(8, 48, 496, 328)
LAUNCHERS = {name: Box(8 + 108 * place, 5, 100, 30) for place, name in enumerate(("Files", "Editor", "Settings"))}
BUTTONS = {
    "Open": Box(300, 88, 190, 32),
    "Delete": Box(300, 128, 190, 32),
    "Rename": Box(300, 250, 190, 32),
    "Save": Box(390, 84, 100, 30),
    "Apply": Box(300, 320, 190, 32),
}
NEW_NAME, FILE_NAME, TEXT = Box(300, 212, 190, 30), Box(110, 84, 270, 30), Box(20, 124, 470, 240)


def row(place: int) -> Box:
    return Box(20, 86 + 31 * place, 260, 29)


class Applications:
    """One window is open at a time, and what was not saved in it is lost."""

    def __init__(self) -> None:
        import tkinter

        self.tk, self.root = tkinter, tkinter.Tk()
        self.root.geometry("{}x{}+0+0".format(*SIZE))
        self.root.configure(background=BACKGROUND)
        # A blinking cursor or a double click would make the screen depend on how fast the model is.
        options = {"font": "{DejaVu Sans} -16", "insertOffTime": 0, "Entry.background": "white"}
        options |= {f"{kind}.takeFocus": 0 for kind in ("Button", "Checkbutton", "Radiobutton")}
        for name, value in options.items():
            self.root.option_add(f"*{name}", value)
        for kind in ("Entry", "Text"):
            for event in ("<Double-Button-1>", "<Triple-Button-1>"):
                self.root.unbind_class(kind, event)
        self._widgets: list[Any] = []
        tkinter.Frame(background=PANEL).place(x=0, y=0, width=SIZE[0], height=40)
        for name, opening in (("Files", self.files), ("Editor", self.editor), ("Settings", self.settings)):
            tkinter.Button(text=name, command=opening).place(**LAUNCHERS[name]._asdict())
        self.root.update()
        # There is no window manager to give it the keyboard.
        self.root.focus_force()

    def files(self, note: str = "") -> None:
        self._window("Documents", note)
        chosen = self.tk.StringVar(value="/")
        for place, name in enumerate(sorted(os.listdir(DOCUMENTS))):  # noqa: PTH208
            look = {"indicatoron": False, "anchor": "w", "padx": 8, "background": "white", "selectcolor": "#b5d5ff"}
            self._put(row(place), "Radiobutton", text=name, variable=chosen, value=name, **look)
        self._put(Box(300, 184, 190, 26), "Label", text="New name", anchor="w")
        new_name = self._put(NEW_NAME, "Entry")

        def rename(path: Path) -> None:
            if not _is_name(name := new_name.get().strip()) or (DOCUMENTS / name).exists():
                return self.files("that name cannot be used")
            path.rename(DOCUMENTS / name)
            return self.files("renamed")

        def delete(path: Path) -> None:
            path.unlink()
            self.files("deleted")

        def on_chosen(action: Callable[[Path], None]) -> Callable[[], None]:
            return lambda: self.files("choose a file") if chosen.get() == "/" else action(DOCUMENTS / chosen.get())

        for label, action in (("Open", self.editor), ("Delete", delete), ("Rename", rename)):
            self._put(BUTTONS[label], "Button", text=label, command=on_chosen(action))

    def editor(self, path: Path | None = None) -> None:
        title = self._window("Text editor")
        self._put(Box(20, 84, 86, 30), "Label", text="File name", anchor="w")
        name, text = self._put(FILE_NAME, "Entry"), self._put(TEXT, "Text", background="white", padx=8, pady=6)
        if path:
            name.insert(0, path.name)
            text.insert("1.0", path.read_text("utf-8"))

        def save() -> None:
            wanted = name.get().strip()
            if not _is_name(wanted) or len({wanted, *(each.name for each in DOCUMENTS.iterdir())}) > MOST_FILES:
                return title.configure(text="Text editor: that name cannot be used, or the folder is full")
            (DOCUMENTS / wanted).write_text(text.get("1.0", "end-1c"), "utf-8")
            return title.configure(text="Text editor: saved")

        self._put(BUTTONS["Save"], "Button", text="Save", command=save)

    def settings(self, note: str = "") -> None:
        self._window("Preferences", note)
        switches = {name: self.tk.BooleanVar(value=on) for name, on in json.loads(SETTINGS.read_bytes()).items()}
        for place, (name, switch) in enumerate(switches.items()):
            self._put(row(place), "Checkbutton", text=name, variable=switch, anchor="w")

        def apply() -> None:
            SETTINGS.write_text(json.dumps({name: switch.get() for name, switch in switches.items()}))
            self.settings("applied")

        self._put(BUTTONS["Apply"], "Button", text="Apply", command=apply)

    def _window(self, title: str, note: str = "") -> Any:
        while self._widgets:
            self._widgets.pop().destroy()
        self._put(WINDOW, "Frame")
        look = {"background": PANEL, "foreground": "white", "anchor": "w", "padx": 10}
        return self._put(WINDOW._replace(height=28), "Label", text=f"{title}: {note}" if note else title, **look)

    def _put(self, box: Box, kind: str, **options: Any) -> Any:
        self._widgets.append(widget := getattr(self.tk, kind)(**options))
        widget.place(**box._asdict())
        return widget


def _is_name(name: str) -> bool:
    return 0 < len(name) <= 100 and "/" not in name and not name.startswith(".")


def start_x_server() -> None:
    ready, theirs = os.pipe()
    screen = ["-screen", "0", "{}x{}x24".format(*SIZE), "-nolisten", "tcp", "-noreset", "-extension", "GLX"]
    subprocess.Popen(["Xvfb", "-displayfd", str(theirs), *screen], pass_fds=[theirs], stdout=sys.stderr)
    os.close(theirs)
    with os.fdopen(ready) as pipe:
        os.environ["DISPLAY"] = f":{pipe.readline().strip()}"


def main() -> None:
    from PIL import ImageGrab

    setup = json.loads(input())
    for folder in (DOCUMENTS, SETTINGS.parent):
        folder.mkdir()
    for name, text in setup["files"].items():
        (DOCUMENTS / name).write_text(text, "utf-8")
    SETTINGS.write_text(json.dumps(setup["settings"]))
    start_x_server()
    applications = Applications()
    print("{}")
    for request in map(json.loads, sys.stdin):
        if "xdotool" in request:
            subprocess.run(["xdotool", *request["xdotool"]], check=True, stdout=sys.stderr)
        # It returns when the X server has drawn everything, and has no more events.
        applications.root.update()
        ImageGrab.grab(xdisplay=os.environ["DISPLAY"]).save(png := io.BytesIO(), "PNG")
        files = {path.name: path.read_text("utf-8") for path in DOCUMENTS.iterdir()}
        state = {"files": files, "settings": json.loads(SETTINGS.read_bytes())}
        print(json.dumps({"png": base64.b64encode(png.getvalue()).decode(), **state}))


if __name__ == "__main__":
    main()
