"""Checks the families, for the catalog: `python -m environments.adapters.reasoning_gym.survey [FAMILY ...]`.

This runs the library's code, so nothing in the console imports it.
"""

import json
import sys
from typing import Any

from environments.adapters.reasoning_gym import SURVEY, Families, families
from environments.adapters.reasoning_gym.adapter import EXECUTING
from environments.adapters.reasoning_gym.library import default_settings, family_modules, load_family
from environments.check import CheckReport, check_environment
from environments.check.findings import Family
from environments.episodes import EnvironmentFailure
from environments.host.client import HostedEnvironment

# Stricter than a qualification: where one answer passes half the tasks, a model that has learned nothing can gain much.
CONSTANT_LIMIT = 0.5
SAMPLE = 200
COUNTING_SECONDS = 0.5


def survey(name: str) -> Family:
    settings = {key: _as_json(value) for key, value in default_settings(name).items() if _is_json(value)}
    report: CheckReport | None = None
    try:
        with HostedEnvironment("reasoning_gym", name) as hosted:
            report = check_environment(
                hosted, sample=SAMPLE, counting_seconds=COUNTING_SECONDS, constant_limit=CONSTANT_LIMIT
            )
        unsound = report.problem or _unproven(report)
    except EnvironmentFailure as failure:
        unsound = f"Its generator did not give its tasks. {failure}"
    levels = _levels(name, settings)
    return Family(settings=settings, levels=levels, executes_replies=name in EXECUTING, check=report, unsound=unsound)


def _unproven(report: CheckReport) -> str | None:
    right = next(finding for finding in report.findings if finding.key == "right")
    return right.detail if right.result == "skipped" else None


def _levels(name: str, defaults: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A level that the library itself refuses, or that repeats an easier one, is left out."""
    factory = load_family(name)
    if not factory.has_curriculum(name):
        return {}
    curriculum = factory.create_curriculum(name)
    levels: dict[str, dict[str, Any]] = {}
    for level in range(max(len(each.levels) for each in curriculum.attributes.values())):
        curriculum.set_global_level(level)
        try:
            config = curriculum.generate_configuration()
            getattr(config, "validate", lambda: None)()
        except (AssertionError, TypeError, ValueError):
            continue
        chosen = {key: _as_json(getattr(config, key)) for key in defaults}
        changed = {key: value for key, value in chosen.items() if value != defaults[key]}
        if changed not in levels.values():
            levels[f"level {level + 1}"] = changed
    return levels


def _is_json(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _as_json(value: object) -> Any:
    return json.loads(json.dumps(value))


def main(names: list[str]) -> None:
    """With names, only those families are checked again."""
    surveyed = dict(families()) if names else {}
    for name in names or sorted(family_modules()):
        surveyed[name] = survey(name)
        print(f"{name}: {surveyed[name].unsound or 'sound'}", flush=True)
    SURVEY.write_bytes(Families.dump_json(dict(sorted(surveyed.items())), indent=1) + b"\n")


if __name__ == "__main__":
    main(sys.argv[1:])
