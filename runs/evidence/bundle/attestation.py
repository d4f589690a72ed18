"""An in-toto Statement over a bundle's payload, in a DSSE envelope signed with Ed25519."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key
from pydantic import BaseModel, Field
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import Error as SigningError

from runs.evidence.bundle.layout import Digest, document_bytes
from runs.evidence.record import Count
from runs.protocol.text import canonical_json

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:heldout:evidence:1"
_CONVERTED = "was changed: its line ends were converted, as Git does on Windows. Verify the original zip"


class BadAttestation(ValueError):
    """The message completes a sentence that begins with the file's name."""


@dataclass(frozen=True)
class Attestation:
    # By path from the bag's folder.
    subjects: dict[str, Digest]
    public_key: Ed25519PublicKey


class _Size(BaseModel):
    size: Count


class _Subject(BaseModel):
    name: Annotated[str, Field(pattern=r"^data/[ -~]+$")]
    digest: Annotated[dict[Literal["sha256"], str], Field(min_length=1)]
    annotations: _Size


class _Predicate(BaseModel):
    public_key: str


class _Statement(BaseModel):
    type: str = Field(alias="_type")
    subject: list[_Subject]
    predicate_type: str = Field(alias="predicateType")
    predicate: _Predicate


def fingerprint(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()


def pem_of(key: Ed25519PublicKey) -> str:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def key_from_pem(pem: bytes) -> Ed25519PublicKey:
    try:
        key = load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("is not an Ed25519 public key in PEM form")
    return key


def sign(subjects: Mapping[str, Digest], key: Ed25519PrivateKey) -> bytes:
    from securesystemslib.signer import CryptoSigner, SSlibKey

    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [
            {"name": path, "digest": {"sha256": digest.sha256}, "annotations": {"size": digest.size}}
            for path, digest in sorted(subjects.items())
        ],
        "predicateType": PREDICATE_TYPE,
        "predicate": {"public_key": pem_of(key.public_key())},
    }
    envelope = Envelope(canonical_json(statement), PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(key, SSlibKey.from_crypto(key.public_key(), fingerprint(key.public_key()))))
    return _envelope_bytes(envelope)


def read_attestation(data: bytes) -> Attestation:
    """Only if the key that the statement names has signed it. Whether to trust that key is the caller's question."""
    from securesystemslib.signer import SSlibKey

    try:
        envelope = Envelope.from_dict(json.loads(data))
        statement = _Statement.model_validate_json(envelope.payload)
        key = key_from_pem(statement.predicate.public_key.encode())
        # Base64 and JSON have several spellings for one value, and a changed file must never pass.
        unchanged = _envelope_bytes(envelope) == data and len(envelope.signatures) == 1
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, SigningError):
        raise BadAttestation("is not a DSSE envelope that holds a Heldout statement") from None
    try:
        envelope.verify([SSlibKey.from_crypto(key, fingerprint(key))], 1)
    except SigningError:
        raise BadAttestation("has a signature that does not match its statement") from None
    if (envelope.payload_type, statement.type, statement.predicate_type) != (
        PAYLOAD_TYPE,
        STATEMENT_TYPE,
        PREDICATE_TYPE,
    ):
        raise BadAttestation("is of a type that this version of Heldout does not know")
    subjects = {each.name: Digest(each.digest["sha256"], each.annotations.size) for each in statement.subject}
    if not unchanged or len(subjects) != len(statement.subject):
        raise BadAttestation(_CONVERTED if b"\r" in data else "was changed")
    return Attestation(subjects, key)


def _envelope_bytes(envelope: Envelope) -> bytes:
    signatures = [{"keyid": each["keyid"], "sig": each["sig"]} for each in envelope.to_dict()["signatures"]]
    payload = envelope.to_dict()["payload"]
    return document_bytes({"payload": payload, "payloadType": envelope.payload_type, "signatures": signatures})
