"""What a worker tells the console about its harnesses, and how a run asks for them."""

from typing import Any, get_args

from pydantic import BaseModel

from environments.harnesses.definition import Api, Harness, HarnessPlan, SandboxKind
from environments.harnesses.install import Check, harbor_receipt, installation_of, known_harnesses
from runs.protocol.vocabulary import Runtime
from runs.runtimes.cloud import PROVIDERS, offered_providers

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


def sandbox_labels(sandbox: SandboxKind) -> dict[str, str]:
    return {} if sandbox == "bubblewrap" else {f"harness library, Harbor, for {sandbox}": QUALIFIED}


def sandbox_fields(sandbox: SandboxKind) -> dict[str, Any]:
    """Of a `RunSpec`. For a sandbox in the cloud, the worker has only Harbor's process."""
    if sandbox in PROVIDERS:
        return {"rollout_runtime": Runtime.PROCESS, "cloud_sandbox": sandbox}
    return {"rollout_runtime": Runtime(sandbox)}


def required_labels(plan: HarnessPlan) -> dict[str, str]:
    return {label_of(name, plan.sandbox): QUALIFIED for name in plan.names} | sandbox_labels(plan.sandbox)


def advertised() -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The installed harnesses, and a worker's label for each sandbox in which one has passed its check.

    A check in the cloud would cost money outside any run, so there one in a local sandbox counts.
    """
    offers, has_harbor = [offer for offer in local_offers() if offer.runtime], bool(harbor_receipt())
    clouds = [kind for kind in get_args(SandboxKind) if kind in offered_providers() and has_harbor]
    passed = [(offer.name, kind) for offer in offers for kind, check in offer.checks.items() if check.passed]
    labels = {label_of(name, each): QUALIFIED for name, kind in passed for each in (kind, *clouds)}
    by_harbor: list[SandboxKind] = ["docker", *clouds] if has_harbor else []
    for kind in by_harbor:
        labels |= sandbox_labels(kind)
    return [offer.model_dump(mode="json") for offer in offers], labels
