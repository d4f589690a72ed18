"""What all commands share: output, --json, the connection, errors, exit statuses and common options.

Names, reasons and logs are other people's text, so nothing that is printed may control the reader's terminal.
"""

from __future__ import annotations

import argparse
import codecs
import json
import os
import re
import signal
import sys
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import Any, Protocol, TextIO

from heldout.api import Client, Json
from heldout.errors import ApiError, HeldoutError, UnreachableError

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Colours, erasing the line, and the step up that stacked progress bars take.
_HARMLESS = r"\x1b\[[0-9;:]{0,64}m|\x1b\[[012]?K|\x1b\[1?A"
_LOG_CONTROL = re.compile(rf"({_HARMLESS})|\x1b\[[0-?]{{0,64}}[@-~]|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64})?\Z")

Handler = Callable[[argparse.Namespace], int]
RETRY_SECONDS = 10
_ID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Exit(IntEnum):
    OK = 0
    NOT_SUCCEEDED = 1
    REFUSED = 2
    NOT_IMPROVED = 3
    UNREACHABLE = 4
    DISAGREES = 5


class Commands(Protocol):
    def add_parser(self, name: str, **options: Any) -> argparse.ArgumentParser: ...


def safe(text: object) -> str:
    """On one line, with control characters spelled out."""
    return _UNSAFE.sub(lambda found: found.group().encode("unicode_escape").decode(), str(text))


def write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def show(*lines: str) -> None:
    """Prints a command's result on standard output."""
    write(sys.stdout, "".join(f"{safe(line)}\n" for line in lines))


def say(*lines: str) -> None:
    """Prints a message on standard error. If that has been closed, it must not end a job."""
    with suppress(OSError):
        write(sys.stderr, "".join(f"{safe(line)}\n" for line in lines))


def print_json(value: Any) -> None:
    write(sys.stdout, json.dumps(value) + "\n")


def print_result(args: argparse.Namespace, value: Any, *lines: str) -> None:
    """`value` with --json, and otherwise `lines`."""
    if args.json:
        print_json(value)
    else:
        show(*lines)


def local_time(moment: str) -> str:
    """Formats one of the API's timestamps in the local time zone."""
    return f"{datetime.fromisoformat(moment.replace('Z', '+00:00')).astimezone():%Y-%m-%d %H:%M}"


def width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[safe(cell) for cell in row] for row in rows]
    widths = [max(map(width, column)) for column in zip(*cells)]
    return ["  ".join(cell + " " * (room - width(cell)) for cell, room in zip(row, widths)).rstrip() for row in cells]


class LogText:
    """Decodes a log that arrives in pieces, which may end inside a character or an escape sequence."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def plain(self, piece: bytes, *, final: bool = False) -> str:
        return self._decoder.decode(piece, final)

    def for_terminal(self, piece: bytes) -> str:
        text = self._held + self.plain(piece)
        unfinished = _UNFINISHED.search(text)
        self._held = unfinished.group() if unfinished else ""
        return _LOG_CONTROL.sub(lambda found: found.group(1) or "", text.removesuffix(self._held))


def add_command(commands: Commands, name: str, handler: Handler, summary: str) -> argparse.ArgumentParser:
    # With abbreviations, an option added later could break a script that shortened another.
    parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")
    parser.set_defaults(handler=partial(_guarded, handler))
    return parser


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's id, the start of it, or its link")


def connect(retry_seconds: float = RETRY_SECONDS, **options: Any) -> Client:
    chosen = os.environ.get("HELDOUT_RETRY_SECONDS", "").strip()
    if chosen and not chosen.isdecimal():
        raise HeldoutError(f"HELDOUT_RETRY_SECONDS must be a whole number; got {chosen!r}.")
    return Client(retry_seconds=int(chosen) if chosen else retry_seconds, **options)


def find_run(client: Client, reference: str) -> Json:
    text = reference.strip().lower()
    if whole := re.search(_ID, text):
        try:
            return client.run(whole.group())
        except ApiError as error:
            if error.status != 404:
                raise
            raise HeldoutError(f"This token's team has no run {whole.group()}.") from None
    if not re.fullmatch("[0-9a-f-]{4,35}", text):
        raise HeldoutError(f"{reference!r} is not a run: give its id, at least 4 characters of it, or its link.")
    found = list(islice((run for run in client.rows("runs/", q=text, archived="any") if run["id"].startswith(text)), 2))
    if len(found) != 1:
        cause = "More than one run's id starts" if found else "This token's team has no run whose id starts"
        raise HeldoutError(f"{cause} with {text}.")
    return found[0]


def _guarded(handler: Handler, args: argparse.Namespace) -> int:
    try:
        status = handler(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        return _report(
            HeldoutError(f"{error.filename2 or error.filename or 'heldout'}: {error.strerror or error}."), args
        )
    except HeldoutError as error:
        return _report(error, args)
    return status


def _report(error: HeldoutError, args: argparse.Namespace) -> int:
    say(*str(error).split("\n"))
    if args.json:
        print_json({"detail": str(error), **(error.problem if isinstance(error, ApiError) else {})})
    return Exit.UNREACHABLE if isinstance(error, UnreachableError) else Exit.REFUSED


def add_labels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="what the run is called")
    parser.add_argument("--tag", dest="tags", metavar="TAG", action="append", help="may be repeated")
    parser.add_argument("--notes", metavar="TEXT")


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--spending-limit", metavar="DOLLARS", type=dollars, help="the most that the run may cost")
    parser.add_argument("--time-limit", metavar="TIME", type=seconds, help="such as 90, 30m or 1h30m")
    parser.add_argument("--idempotency-key", metavar="KEY", help="repeating the command with it starts nothing new")


def add_placement(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--cluster", metavar="NAME", help="submit it to one of the operator's clusters")
    parser.add_argument("--nodes", metavar="N", type=positive, help="of the cluster, each with the run's GPUs")


def add_following(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--follow", action="store_true", help="wait for the end; exit 1 unless it succeeded")
    parser.add_argument("--fail-unless-improved", action="store_true", help="follow; exit 3 on any other verdict")


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The options that were typed, so that the defaults stay the console's."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def dollars(text: str) -> str:
    amount = text.strip().removeprefix("$").strip()
    if re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+|[1-9][0-9]{0,2}(,[0-9]{3})+\.[0-9]+", amount):
        return amount.replace(",", "")
    advice = "a comma could separate thousands or decimals; " if "," in amount else ""
    raise argparse.ArgumentTypeError(f"{text!r} is not an amount of dollars: {advice}write it like 5, 1.50 or 1500")


def seconds(text: str) -> int:
    typed = text.replace(" ", "").lower()
    if re.fullmatch(r"[0-9]{1,12}", typed):
        return int(typed)
    if not re.fullmatch(r"([0-9]{1,12}(\.[0-9]+)?[dhms])+", typed):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time: write seconds, or 30m, 1.5h, 1h30m or 2d")
    return round(sum(float(count) * _UNITS[unit] for count, unit in re.findall(r"([0-9.]+)([dhms])", typed)))


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} must be NAME=VALUE")
    return name, value


def setting(text: str) -> tuple[str, Any]:
    """A value that is JSON, such as 3e-4 or true, is taken as JSON, so that its column sorts as numbers."""
    name, value = pair(text)
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
