"""The offline verifier: checks that the files are those that were signed, and that the figures follow from the rows."""

import json
import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import BaseModel, ValidationError, computed_field

from runs.evidence.assessment import Assessment, assess
from runs.evidence.bundle import layout
from runs.evidence.bundle.attestation import Attestation, BadAttestation, fingerprint, read_attestation
from runs.evidence.bundle.layout import ATTESTATION, OMITTED, Digest, Omission, digest_blocks, may_omit, tag_files
from runs.evidence.bundle.reader import READ_ERRORS, Bundle
from runs.evidence.comparison import WORDING, Comparison
from runs.evidence.managed import Regrader
from runs.evidence.record import FORMAT_VERSION, Record, ResultLine, RunFacts
from runs.evidence.wording import counted, some_of
from runs.protocol.vocabulary import Phase

M = TypeVar("M", bound=BaseModel)
TOLERANCE = 1e-9
_OMISSIONS: dict[Omission, str] = {"left_out": "left out of this export", "pruned": "pruned by retention"}
BEYOND_ANY_CHECK = (
    "That the model gave these answers: a signature proves origin, not truth. `heldout reproduce` runs a recipe again.",
    "The traces, log and metrics, beyond their hashes. Saved answers were not read from the replies again.",
    "The wording of report.html. It is the signed file, but only the figures above were recomputed.",
)


class Problem(BaseModel):
    path: str
    kind: Literal["changed", "missing", "added", "signature", "invalid", "figures"]
    detail: str

    def __str__(self) -> str:
        return f"{self.path} {self.detail}."


class Signer(BaseModel):
    fingerprint: str
    # Whether it is the key that the caller gave. Otherwise it is only the key inside the bundle.
    trusted: bool


class Findings(BaseModel):
    problems: list[Problem] = []
    signer: Signer | None = None
    run: RunFacts | None = None
    # As computed here from the rows. Null unless the bundle is sound.
    comparison: Comparison | None = None
    files_checked: int = 0
    # Signed files that the bundle says it does not hold, each "left_out" or "pruned".
    omitted: dict[str, str] = {}
    not_checked: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sound(self) -> bool:
        return not self.problems


class InvalidFile(Exception):
    """A file is as it was signed, but is not what the format requires."""

    def __init__(self, path: str, detail: str) -> None:
        self.problem = Problem(path=path, kind="invalid", detail=detail)
        super().__init__(str(self.problem))


def verify(
    bundle: Bundle, regrader: Regrader, trusted: Ed25519PublicKey | None = None
) -> tuple[Findings, Assessment | None]:
    """The assessment comes only with a sound bundle."""
    findings, assessment = Findings(), None
    subjects = _check_integrity(bundle, trusted, findings)
    if findings.sound:
        try:
            assessment = _recompute(bundle, subjects, regrader, findings)
        except InvalidFile as invalid:
            findings.problems.append(invalid.problem)
    if assessment is None or not findings.sound:
        findings.not_checked = [] if assessment else ["The figures, since the files that they come from are not sound."]
        return findings, None
    findings.comparison = assessment.comparison
    findings.not_checked = [*_not_checked(bundle, findings, assessment.comparison), *BEYOND_ANY_CHECK]
    return findings, assessment


def parsed(model: type[M], path: str, data: bytes, line: int | None = None) -> M:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        place = ", ".join(filter(None, (f"line {line}" if line else "", ".".join(map(str, first["loc"])))))
        raise InvalidFile(path, f"does not follow the format ({place or 'as a whole'}: {first['msg']})") from None


def lines_of(bundle: Bundle, path: str, model: type[M]) -> Iterator[M]:
    return (parsed(model, path, line, number) for number, line in enumerate(bundle.lines(path), 1))


def results_in(bundle: Bundle, record: Record, phase: Phase) -> Iterator[ResultLine]:
    path, count, last = layout.RESULTS[phase], 0, -1
    for count, row in enumerate(lines_of(bundle, path, ResultLine) if path in bundle.sizes else [], 1):
        if row.phase != phase or row.seq <= last:
            raise InvalidFile(path, f"has an attempt that is out of order or of another phase, on line {count}")
        last = row.seq
        yield row
    if count != record.attempts.get(phase, 0):
        raise InvalidFile(path, f"has {counted(count, 'attempt')}, which is not what {layout.RECORD} says")


def _recompute(bundle: Bundle, subjects: dict[str, Digest], regrader: Regrader, findings: Findings) -> Assessment:
    if unsigned := [path for path in layout.REQUIRED if path not in subjects]:
        raise InvalidFile(layout.ATTESTATION, f"does not cover {some_of(unsigned)}")
    record = parsed(Record, layout.RECORD, bundle.document(layout.RECORD))
    _check_record(record, subjects)
    findings.run = record.run
    # In a self-reported run no figure rests on these rows, so nothing else would hold them to the format.
    deque(results_in(bundle, record, Phase.VALIDATION), maxlen=0)
    claimed = parsed(Comparison, layout.COMPARISON, bundle.document(layout.COMPARISON))
    try:
        assessment = assess(record, partial(results_in, bundle, record), regrader, omitted=findings.omitted)
    except (ValueError, RecursionError):
        raise InvalidFile(layout.RECORD, "holds a value that cannot be hashed as JSON") from None
    found = assessment.comparison.model_dump(mode="json")
    # A bundle from before the transfer matrix makes no claim about it.
    unclaimed = {"transfer"} - claimed.model_fields_set
    # Nor does one claim a field that a table has gained since.
    claims = claimed.model_dump(mode="json") | claimed.model_dump(mode="json", exclude_unset=True)
    for name, stated in claims.items():
        if name not in WORDING | unclaimed and not _agree(stated, found[name]):
            detail = f"states {name} as {stated}, but the rows give {found[name]}"
            findings.problems.append(Problem(path=layout.COMPARISON, kind="figures", detail=detail))
    return assessment


def _check_record(record: Record, subjects: dict[str, Digest]) -> None:
    if record.format_version != FORMAT_VERSION:
        raise InvalidFile(layout.RECORD, f"is of format version {record.format_version}; this verifier reads version 1")
    listed = {output.file: Digest(output.sha256, output.size) for output in record.outputs}
    others = {path: digest for path, digest in subjects.items() if path not in (*layout.REQUIRED, *layout.OPTIONAL)}
    # A file under another's name would change what a trace shows.
    others = {path: digest for path, digest in others.items() if layout.media_hash(path) != digest.sha256}
    if listed != others or len(listed) != len(record.outputs) or not all(f.startswith(layout.OUTPUTS) for f in listed):
        raise InvalidFile(layout.RECORD, "lists other outputs than those that were signed")


def _agree(stated: Any, found: Any) -> bool:
    if isinstance(stated, float) and isinstance(found, float):
        return math.isclose(stated, found, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    if isinstance(stated, list) and isinstance(found, list):
        return len(stated) == len(found) and all(map(_agree, stated, found))
    if isinstance(stated, dict) and isinstance(found, dict):
        return all(_agree(value, found[name]) for name, value in stated.items())
    return bool(stated == found)


def _not_checked(bundle: Bundle, findings: Findings, comparison: Comparison) -> Iterator[str]:
    if findings.signer and not findings.signer.trusted:
        yield "Who signed it. Anyone can make a key: pass the console's own with --public-key."
    yield from (f"{check.name}: {check.detail}" for check in comparison.checks if check.result == "skipped")
    if comparison.earlier:
        yield "How many earlier looks there were, and leaks by text or through other runs. They are the signer's word."
    if comparison.reason == "not_finished":
        yield "The results. The run did not succeed, so the bundle makes no claim about them."
    for why, words in _OMISSIONS.items():
        if paths := [path for path, reason in findings.omitted.items() if reason == why]:
            yield f"Files that were {words}, and are listed by hash only: {some_of(paths)}."
    if bundle.litter:
        yield f"Files that a file manager leaves behind, which are no part of the bundle: {some_of(bundle.litter)}."


def _check_integrity(bundle: Bundle, trusted: Ed25519PublicKey | None, findings: Findings) -> dict[str, Digest]:
    """Returns the signed subjects; none if the attestation itself is at fault."""
    if ATTESTATION not in bundle.sizes:
        findings.problems.append(Problem(path=ATTESTATION, kind="missing", detail="is missing"))
        return {}
    try:
        attestation = read_attestation(envelope := bundle.document(ATTESTATION))
    except (BadAttestation, *READ_ERRORS) as error:
        detail = str(error) if isinstance(error, BadAttestation) else "cannot be read"
        findings.problems.append(Problem(path=ATTESTATION, kind="signature", detail=detail))
        return {}
    _check_signer(attestation, trusted, findings)
    findings.omitted = _omitted(bundle, attestation)
    payload = {path: digest for path, digest in attestation.subjects.items() if path not in findings.omitted}
    tags = {name: digest_blocks([data]) for name, data in tag_files(payload, envelope, findings.omitted).items()}
    findings.problems += _differences(bundle, payload | tags)
    findings.files_checked = len(payload) + len(tags)
    return attestation.subjects


def _check_signer(attestation: Attestation, trusted: Ed25519PublicKey | None, findings: Findings) -> None:
    inside = fingerprint(attestation.public_key)
    findings.signer = Signer(fingerprint=inside, trusted=trusted is not None and fingerprint(trusted) == inside)
    if trusted is not None and not findings.signer.trusted:
        detail = f"is signed by the key {inside[:16]}, not by the key you gave ({fingerprint(trusted)[:16]})"
        findings.problems.append(Problem(path=ATTESTATION, kind="signature", detail=detail))


def _omitted(bundle: Bundle, attestation: Attestation) -> dict[str, str]:
    """Only the omissions that the format allows. Any other makes the file differ from what is then expected of it."""
    try:
        stated = json.loads(bundle.document(OMITTED)) if OMITTED in bundle.sizes else {}
    except (ValueError, RecursionError, *READ_ERRORS):
        return {}
    if not isinstance(stated, dict):
        return {}
    return {path: why for path, why in stated.items() if path in attestation.subjects and may_omit(path, why)}


def _differences(bundle: Bundle, expected: dict[str, Digest]) -> Iterator[Problem]:
    for path, digest in expected.items():
        if path not in bundle.sizes:
            yield Problem(path=path, kind="missing", detail="is missing")
        elif not _is_unchanged(bundle, path, digest):
            yield Problem(path=path, kind="changed", detail="was changed")
    for path in (*sorted(bundle.sizes.keys() - expected.keys()), *bundle.outside):
        yield Problem(path=path, kind="added", detail="was added")


def _is_unchanged(bundle: Bundle, path: str, digest: Digest) -> bool:
    # By size first, so that nothing larger than what was signed is ever expanded.
    try:
        return bundle.sizes[path] == digest.size and digest_blocks(bundle.blocks(path)) == digest
    except READ_ERRORS:
        return False
