"""What the environment check has found, for an entry of the catalog."""

from dataclasses import dataclass

from environments.check.findings import NAMES, Finding
from recipes.qualification_report import QualificationCheck
from recipes.queries.catalog import Listing

_KEYS = {name: key for key, name in NAMES.items()}


@dataclass(frozen=True)
class EnvironmentCheck:
    # The recipe whose qualification made the check. None for the one that ships with Heldout, at default settings.
    recipe: str | None
    findings: list[Finding]


def checks_of(listing: Listing) -> list[EnvironmentCheck]:
    """Only a qualification has a model, so only it can say whether there is something to learn."""
    shipped = listing.family and listing.family.check
    checks = [EnvironmentCheck(None, shipped.findings)] if shipped else []
    for recipe, availability in listing.recipes:
        stored = availability.qualification.checks if availability.qualification else []
        if findings := [_finding(QualificationCheck(**check)) for check in stored if check["name"] in _KEYS]:
            checks.append(EnvironmentCheck(recipe.id, findings))
    return checks


def _finding(check: QualificationCheck) -> Finding:
    result = "passed" if check.passed else "failed" if check.blocks else "warning"
    return Finding(key=_KEYS[check.name], name=check.name, result=result, detail=check.detail)
