"""`heldout verify`. It needs no Django, database, network or training library."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from heldout.cli.base import Commands, write

if TYPE_CHECKING:
    from runs.evidence.bundle.verify import Findings
    from runs.evidence.comparison import Comparison

SOUND, NOT_SOUND, NOT_A_BUNDLE = 0, 1, 2


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "verify",
        help="check an evidence bundle, offline",
        epilog="Exit status: 0 sound, 1 not sound, 2 not a bundle.",
    )
    parser.add_argument("bundle", metavar="BUNDLE", type=Path, help="a zip, or the folder that it unpacks to")
    parser.add_argument("--public-key", metavar="F", type=Path, help="fail unless this PEM key signed the bundle")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.set_defaults(handler=run_verify)


def run_verify(args: argparse.Namespace) -> int:
    from recipes.regrade import regrader
    from runs.evidence.bundle.attestation import key_from_pem
    from runs.evidence.bundle.reader import NotABundle, open_bundle
    from runs.evidence.bundle.verify import verify

    try:
        key = key_from_pem(args.public_key.read_text("utf-8-sig").encode()) if args.public_key else None
    except (OSError, ValueError) as error:
        cause = (
            error.strerror if isinstance(error, OSError) else "it is not an Ed25519 public key in PEM form, as UTF-8"
        )
        return _refuse(f"Cannot use {args.public_key} as the key: {cause}.", args.json)
    try:
        with open_bundle(args.bundle) as bundle:
            findings, _ = verify(bundle, regrader, key)
    except (NotABundle, OSError) as error:
        return _refuse(f"{args.bundle} is not a bundle that can be checked. {error}", args.json)
    _show(
        json.dumps(findings.model_dump(mode="json"), indent=2)
        if args.json
        else "\n".join(map(_escaped, _lines(findings)))
    )
    return SOUND if findings.sound else NOT_SOUND


def _show(text: str) -> None:
    try:
        write(sys.stdout, text + "\n")
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python would flush again at exit, and replace the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse(sentence: str, as_json: bool) -> int:
    if as_json:
        print(json.dumps({"sound": False, "error": sentence}))
    write(sys.stderr, _escaped(sentence) + "\n")
    return NOT_A_BUNDLE


def _escaped(line: str) -> str:
    """A stranger's text must neither control the terminal nor hide in invisible characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line.replace("−", "-"))


def _lines(findings: "Findings") -> Iterator[str]:
    if findings.sound:
        yield f"Sound: {findings.files_checked:,} files are as they were signed, and the figures follow from the rows."
    else:
        yield "NOT SOUND"
        yield from (f"  {problem}" for problem in findings.problems)
    yield ""
    if signer := findings.signer:
        whose = "the key you gave" if signer.trusted else "the key inside the bundle, which is untrusted"
        yield f"Signer   Signed by {whose}: {signer.fingerprint}"
    if run := findings.run:
        yield f"Run      {run.name} ({run.kind}, {run.status}), {run.id}"
    if findings.comparison:
        yield from _comparison_lines(findings.comparison)
    if findings.not_checked:
        yield from ("", "Not checked", *(f"  {sentence}" for sentence in findings.not_checked))


def _comparison_lines(comparison: "Comparison") -> Iterator[str]:
    from runs.evidence.wording import score_text

    yield f"Verdict  {comparison.verdict} ({', '.join(filter(None, (comparison.reason, comparison.trust)))})"
    yield from (f"         {sentence}" for sentence in (comparison.summary, comparison.detail))
    for row in comparison.environments or []:
        scores = " to ".join(score_text(score, row.measure) for score in (row.before, row.after))
        yield f"         {row.label}{' (guard)' * row.guard}: {row.verdict}, {scores}"
    yield from (f"Warning  {warning}" for warning in comparison.warnings)
    yield from ("", "Checks")
    for check in comparison.checks:
        if check.result != "skipped":
            yield f"  {check.result:<7}{check.name}. {check.detail}"
