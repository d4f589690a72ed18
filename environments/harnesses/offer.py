"""What a worker tells the console about its harnesses, and how a run asks for them."""

from typing import Any, get_args

from pydantic import BaseModel

from environments.harnesses.definition import Api, Harness, HarnessPlan, SandboxKind
from environments.harnesses.install import Check, installation_of, known_harnesses

QUALIFIED = "qualified"


class Offer(BaseModel):
    name: str
    title: str
    note: str
    api: Api
    package: str
    version: str
    prompt_tokens: int | None
    # None if it is not installed.
    runtime: str | None = None
    checks: dict[SandboxKind, Check] = {}


def offer_of(harness: Harness) -> Offer:
    described = harness.model_dump(include={"name", "title", "note", "api", "prompt_tokens"})
    return Offer(**described, package=harness.package.name, version=harness.package.version)


def local_offers() -> list[Offer]:
    offers = []
    for harness in known_harnesses().values():
        offers.append(offer := offer_of(harness))
        if program := installation_of(harness):
            offer.runtime = program.receipt.runtime
            offer.checks = {kind: check for kind in get_args(SandboxKind) if (check := program.check_in(kind))}
            estimates = [check.prompt_tokens for check in offer.checks.values()]
            offer.prompt_tokens = next(filter(None, (offer.prompt_tokens, *estimates)), None)
    return offers


def label_of(name: str, sandbox: SandboxKind) -> str:
    return f"harness {name} in {sandbox}"


def required_labels(plan: HarnessPlan) -> dict[str, str]:
    return {label_of(name, plan.sandbox): QUALIFIED for name in plan.names}


def advertised() -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The installed harnesses, and a worker's label for each sandbox in which one has passed its check."""
    offers = [offer for offer in local_offers() if offer.runtime]
    passed = [(offer.name, kind) for offer in offers for kind, check in offer.checks.items() if check.passed]
    return [offer.model_dump(mode="json") for offer in offers], {label_of(*each): QUALIFIED for each in passed}
