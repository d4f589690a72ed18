"""`heldout grade`. It needs no server, database or Django, unless a judge is one of a console's endpoints."""

import argparse
import hashlib
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.cli.base import Commands, Exit, add_command, connect, dollars, print_json, say, show
from heldout.errors import HeldoutError
from heldout.files import grader_content

if TYPE_CHECKING:
    from environments.check.replies import Sample

SHOWN_CHARACTERS = 300
# A console gives each check a few minutes.
REPLIES_A_CHECK = 100


def register(commands: Commands) -> None:
    parser = add_command(commands, "grade", grade, "try a grader on many replies, with no server")
    parser.epilog = (
        'Each line is like {"reply": "It is 12.", "expected": "12"}, and may have its own "grader" and a known '
        '"outcome". A judge also reads "prompt", and needs no "expected". '
        "Exit status: 0 graded, with or without disagreements, 2 the input was refused."
    )
    parser.add_argument("file", metavar="FILE", type=Path, help="JSON Lines, or - for standard input")
    parser.add_argument(
        "--grader",
        metavar="TOML",
        type=Path,
        help="a recipe's file, or only its grader (default: the one that suits the expected answers)",
    )
    parser.add_argument("--model", help="a hub id or a folder, whose tokenizer gives a Python function completion_ids")
    parser.add_argument(
        "--spending-limit", metavar="DOLLARS", type=dollars, default="1", help="for endpoints that judge (default: 1)"
    )


def grade(args: argparse.Namespace) -> int:
    from environments.check.replies import checked_grader, grade_samples, read_lines, read_samples
    from environments.episodes import EnvironmentFailure
    from environments.graders.composed import GRADER_INPUT
    from environments.graders.judge_models import JudgeModels
    from recipes.tokenizing import ReplyTokenizer
    from runs.protocol.endpoints import chat, endpoint_name
    from teams.refusals import Refused

    recipe = _read_toml(args.grader) if args.grader else {}
    with tempfile.TemporaryDirectory(prefix="heldout-grade-") as inputs:
        (files := Path(inputs, GRADER_INPUT)).mkdir()
        try:
            grader = (
                checked_grader(_with_hashes(recipe.get("grader", recipe), args.grader, files)) if args.grader else None
            )
        except Refused as refusal:
            raise HeldoutError(f"{args.grader}: {refusal}") from None
        model = {"id": args.model} if args.model else recipe.get("model")
        tokenize = None
        if isinstance(model, dict) and isinstance(name := model.get("id"), str):
            tokenize = ReplyTokenizer(Path(name) if Path(name).is_dir() else name, model.get("revision"))
        try:
            content = sys.stdin.buffer.read() if str(args.file) == "-" else args.file.read_bytes()
            samples = read_samples(lines := read_lines(content), grader)
            graders = list({id(sample.grader): sample.grader for sample in samples}.values())
            names = {name for each in graders for name in each.judge_models}
            if any(endpoint_name(name) is not None for name in names):
                results = _graded_by_console(samples, dict(lines), Decimal(args.spending_limit))
            else:
                _find_files(samples, [path.parent for path in (args.grader, args.file) if path], files)
                with closing(JudgeModels(graders, chat)) as judges:
                    results = list(grade_samples(samples, Path(inputs), tokenize, judges if names else None))
        except (Refused, EnvironmentFailure) as problem:
            raise HeldoutError(f"{args.file}: {problem}") from None
    if args.json:
        print_json({"results": [{name: each[name] for name in ("outcome", "answer", "reason")} for each in results]})
    else:
        show(*_report(results, {sample.grader.description for sample in samples}))
    return Exit.OK


def _graded_by_console(samples: "list[Sample]", rows: dict[int, Any], limit: Decimal) -> list[dict[str, Any]]:
    """It holds the endpoints' keys, and charges their tokens to the team."""
    client, results, spent = connect(), [], Decimal(0)
    for first in range(0, len(samples), REPLIES_A_CHECK):
        some = samples[first : first + REPLIES_A_CHECK]
        replies = [rows[each.line] | {"grader": each.grader.model_dump(mode="json")} for each in some]
        check = client.check_grader(replies, spending_limit=str(max(limit - spent, Decimal(0))))
        spent += Decimal(check["cost"])
        for sample, result in zip(some, check["results"], strict=True):
            results.append(sample.given | result)
    say(f"The judges' tokens cost ${spent}.")
    return results


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise HeldoutError(f"{path} is not TOML in UTF-8: {error}.") from None


def _with_hashes(grader: Any, toml: Path, files: Path) -> Any:
    """Here a Python part may name its `file`, which changes with every edit, in place of its hash."""
    parts = grader.get("parts") if isinstance(grader, dict) else None
    for part in parts if isinstance(parts, list) else ():
        if isinstance(part, dict) and part.get("kind") == "python" and "file" in part:
            part["sha256"] = _stage(grader_content(toml.parent / str(part.pop("file"))), files)
    return grader


def _find_files(samples: "list[Sample]", folders: list[Path], files: Path) -> None:
    """Stages the Python graders that are named by their hashes, from among the files in `folders`."""
    from environments.graders.uploads import MAX_GRADER_MIB

    missing = {sha256 for sample in samples for sha256 in sample.grader.files} - {path.stem for path in files.iterdir()}
    near = (path for folder in (*folders, Path()) for suffix in ("py", "zip") for path in folder.glob(f"*.{suffix}"))
    for path in near:
        if not missing:
            return
        if path.is_file() and path.stat().st_size <= MAX_GRADER_MIB * 2**20:
            for content in (path.read_bytes(), grader_content(path)):
                if hashlib.sha256(content).hexdigest() in missing:
                    missing.remove(_stage(content, files))
    if missing:
        advice = 'Put it there, or write file = "reward.py" in place of sha256 in the TOML file.'
        raise HeldoutError(f"No Python file beside these has the hash {min(missing)[:12]}. {advice}")


def _stage(content: bytes, files: Path) -> str:
    from environments.graders.uploads import stored_name

    (path := files / stored_name(content)).write_bytes(content)
    return path.stem


def _report(results: list[dict[str, Any]], graders: set[str]) -> Iterator[str]:
    from environments.check.replies import disagreements, kappa, tally

    for each in disagreements(results):
        known = f", but is known to have {each['known'].replace('error', 'an error')}" if each["known"] else ""
        yield f"Line {each['line']:,} {each['outcome'].replace('error', 'has an error')}{known}."
        yield f"  Reply     {_ending(each['reply'])}"
        yield f"  Expected  {_ending(each['expected'])}"
        yield f"  Read as   {'nothing' if each['answer'] is None else _ending(each['answer'])}"
        first, *more = each["reason"].split("\n")
        yield from (f"  Reason    {first}", *(f"            {line}" for line in more), "")
    counts = tally(results)
    yield f"Grader    {min(graders) if len(graders) == 1 else f'{len(graders):,} different ones'}"
    yield "Replies   {replies:,}: {passed:,} passed, {failed:,} failed, {errors:,} with an error".format(**counts)
    if counts["known"]:
        wrong = "{false_passes:,} wrongly passed, {false_failures:,} wrongly failed".format(**counts)
        yield f"Agreed    {counts['agreed']:,} of {counts['known']:,} known outcomes: {wrong}"
        if (beyond_chance := kappa(results)) is not None:
            yield f"Kappa     {beyond_chance:.2f}, where 0 is chance and 1 is full agreement"
    else:
        yield 'Agreed    unknown: no line has an "outcome" to compare with'


def _ending(text: str) -> str:
    """A reply gives its answer last."""
    return text if len(text) <= SHOWN_CHARACTERS else f"…{text[-SHOWN_CHARACTERS:]}"
