"""A run's Log tab."""

import re
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import render
from django.utils.html import format_html, format_html_join
from django.views.decorators.http import require_GET
from django_htmx.http import reswap, retarget
from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.style import Style

from console.downloads import log_response
from console.web.access import MemberRequest, is_poll, member_required
from console.web.query_string import search_text, whole_number
from console.web.runs.layout import can_change, render_tab
from runs.models import Run
from runs.queries.access import get_run
from runs.queries.logs import read_log, search_log

MAX_ROW_BYTES = 20_000
_MOVES = re.compile(rb"\r*\n|\r|\x1b\[([0-9]{0,4})([AF])|\x1b\[[012]?K|\x1b\[[01]?G")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,60}m")
# Colour is matched first, so that it can be kept while every other control sequence goes.
_CONTROLS = re.compile(
    rf"({_COLOUR.pattern})|\x1b\[[0-?]*[ -/]*[@-~]?|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?"
    r"|\x1b[()]?.?|[\0-\x07\x0b-\x1f\x7f]"
)
# By ANSI number. Black and white would vanish in one theme or the other, so they take the text's own colours.
_HUES = ("dim", "red", "green", "yellow", "blue", "magenta", "cyan", "")
WINDOW_BYTES = 256 * 1024
WINDOW_LINES = 1000
CONTEXT_BYTES = 4096
CONTEXT_LINES = 10
# A page that has followed this much starts again from the end, so that the browser's memory stays flat too.
FOLLOWED_BYTES = 2 * 1024 * 1024


@dataclass
class Row:
    # Where its line begins in the log.
    offset: int
    # Where the text that it shows now begins.
    written_at: int
    data: bytes = b""


class Screen:
    """The rows that a terminal would show for a stretch of a log, with progress bars redrawn in place."""

    def __init__(self, data: bytes, offset: int = 0) -> None:
        self.rows = [Row(offset, offset)]
        self.cursor = 0
        self._at_margin = False
        position = 0
        for move in _MOVES.finditer(data):
            self._write(data[position : move.start()], offset + position)
            self._move(move, offset + move.end())
            position = move.end()
        self._write(data[position:], offset + position)

    def _write(self, text: bytes, offset: int) -> None:
        row = self.rows[self.cursor]
        if self._at_margin and _plain(text.decode(errors="replace")):
            row.data, row.written_at, self._at_margin = text, offset, False
        else:
            row.data += text

    def _move(self, move: re.Match[bytes], offset: int) -> None:
        if move[0].endswith(b"\n"):
            self.cursor += 1
            if self.cursor == len(self.rows):
                self.rows.append(Row(offset, offset))
        elif move[2]:
            self.cursor = max(self.cursor - int(move[1] or 1), 0)
        elif move[0].endswith(b"K"):
            if self._at_margin or b"2" in move[0]:
                self.rows[self.cursor].data = b""
            return
        self._at_margin = True


def _plain(text: str) -> str:
    return _CONTROLS.sub("", text).replace("\b", "")


def coloured(rows: list[Row]) -> list[tuple[int, str]]:
    """Each row's offset and HTML. A colour lasts from one row into the next, as in a terminal."""
    decoder = AnsiDecoder()
    return [(row.offset, _html(decoder, _visible_text(row.data))) for row in rows]


def _visible_text(data: bytes) -> str:
    text = _CONTROLS.sub(lambda control: control[1] or "", data[-MAX_ROW_BYTES:].decode(errors="replace"))
    if "\b" in text:
        text = _backspaced(text)
    return (
        f"[{len(data) - MAX_ROW_BYTES:,} bytes of this line are not shown] {text}"
        if len(data) > MAX_ROW_BYTES
        else text
    )


def _backspaced(text: str) -> str:
    kept: list[str] = []
    for part in text.split("\b"):
        del kept[-1:]
        kept += part
    return "".join(kept)


def _html(decoder: AnsiDecoder, text: str) -> str:
    if not decoder.style and "\x1b" not in text:
        return format_html("{}", text)
    parts: list[str] = []
    for piece in filter(None, re.split(f"({_COLOUR.pattern})", text)):
        if piece.startswith("\x1b"):
            decoder.decode_line(piece)
        elif classes := _classes(decoder.style):
            parts.append(format_html('<span class="{}">{}</span>', classes, piece))
        else:
            parts.append(piece)
    return format_html_join("", "{}", zip(parts))


def _classes(style: Style) -> str:
    number = style.color.downgrade(ColorSystem.STANDARD).number if style.color else None
    names = ["" if number is None else _HUES[number % 8]]
    names += [name for name in ("bold", "dim", "italic", "underline") if getattr(style, name)]
    return " ".join(f"ansi-{name}" for name in names if name)


@dataclass(frozen=True)
class Window:
    """The part of a log on one page. It is found by byte offset, so the size of the log does not matter."""

    start: int
    end: int
    # Each is a line's offset and its HTML. The job may yet redraw the open rows, but not the settled ones.
    settled: list[tuple[int, str]]
    open: list[tuple[int, str]]
    # Reading on from here gives the open rows again, and whatever has followed them.
    resume: int


def _window_before(run: Run, end: int, size: int = WINDOW_BYTES, lines: int = WINDOW_LINES) -> Window:
    start, data = _lines_before(run, end, size, lines)
    return _window(start, data)


def _window_from(run: Run, start: int) -> Window:
    data = b"".join(read_log(run, start, start + WINDOW_BYTES))
    *whole, rest = data.split(b"\n", WINDOW_LINES)
    if len(whole) == WINDOW_LINES or (whole and start + len(data) < run.log_size):
        data = data[: len(data) - len(rest)]
    return _window(start, data)


def _window_around(run: Run, offset: int) -> Window:
    return _window_from(run, _lines_before(run, offset, CONTEXT_BYTES, CONTEXT_LINES)[0])


def last_rows(run: Run) -> list[tuple[int, str]]:
    window = _window_before(run, run.log_size, CONTEXT_BYTES, CONTEXT_LINES)
    return window.settled + window.open


def _lines_before(run: Run, end: int, size: int, lines: int) -> tuple[int, bytes]:
    start = max(end - size, 0)
    try:
        data = b"".join(read_log(run, start, end)) if end else b""
    except FileNotFoundError:
        return end, b""  # The storage has lost it. The run's page must still open, since it is what says so.
    first, *whole = data.removesuffix(b"\n").rsplit(b"\n", lines)
    # The first line is dropped if the window would be too long with it, or holds only its end.
    cut = len(first) + 1 if whole and (start or len(whole) == lines) else 0
    return start + cut, data[cut:]


def _window(start: int, data: bytes) -> Window:
    screen = Screen(data, start)
    rows = coloured(screen.rows if screen.rows[-1].data else screen.rows[:-1])
    resume = screen.rows[screen.cursor].written_at
    return Window(start, start + len(data), rows[: screen.cursor], rows[screen.cursor :], resume)


@require_GET
@member_required()
def log(request: MemberRequest, run_id: UUID) -> HttpResponse:
    run = get_run(request.member, run_id)
    if is_poll(request):
        # Only the header: the log polls `follow`.
        return render_tab(request, run, "runs/log.html")
    text = search_text(request)
    context = _search_context(run, text, whole_number(request, "from") or 0) if text else _chosen_window(request, run)
    return render_tab(request, run, "runs/log.html", context)


@require_GET
@member_required()
def follow(request: MemberRequest, run_id: UUID) -> HttpResponse:
    """What to add to a page that shows the log from `start` to `end`, or a new window when it is too far behind."""
    run = get_run(request.member, run_id)
    start, end, resume = (whole_number(request, name) or 0 for name in ("start", "end", "resume"))
    if end == run.log_size and can_change(run):
        return HttpResponse(status=204)
    window = _window_from(run, resume) if end and run.log_size - start <= FOLLOWED_BYTES else None
    if window is None or window.end != run.log_size:
        window = _window_before(run, run.log_size)
        start = window.start
    continues = window.start == resume and end > 0
    context = {"run": run, "window": window, "start": start, "follow": can_change(run), "continues": continues}
    response = render(request, "runs/parts/log_rows.html", context)
    return response if continues else reswap(retarget(response, "#terminal"), "innerHTML")


@require_GET
@member_required()
def download(request: MemberRequest, run_id: UUID) -> StreamingHttpResponse:
    return log_response(get_run(request.member, run_id))


def _chosen_window(request: MemberRequest, run: Run) -> dict[str, Any]:
    start, before, around = (whole_number(request, name) for name in ("from", "before", "around"))
    if around is not None:
        window = _window_around(run, min(around, run.log_size))
        return {"window": window, "start": window.start, "current": _line_at(window, around)}
    if start is not None:
        window = _window_from(run, min(start, run.log_size))
        return {"window": window, "start": window.start}
    window = _window_before(run, run.log_size if before is None else min(before, run.log_size))
    return {"window": window, "start": window.start, "at_end": True, "follow": before is None and can_change(run)}


def _line_at(window: Window, offset: int) -> int | None:
    return max((line for line, _ in window.settled + window.open if line <= offset), default=None)


def _search_context(run: Run, text: str, start: int) -> dict[str, Any]:
    search = search_log(run, text, start)
    marked = re.compile(f"({re.escape(text)})", re.IGNORECASE)
    # Split on a group, the parts alternate between plain text and matches.
    hits = [(hit.offset, marked.split(_plain(hit.text))) for hit in search.hits]
    return {"text": text, "search": search, "hits": hits, "searched_from": start}
