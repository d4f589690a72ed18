import re
from collections.abc import Iterable

from django.db import transaction
from django.shortcuts import get_object_or_404

from teams.access import require_role
from teams.actions.audit import record
from teams.keys import decrypt, encrypt
from teams.models import Membership, Role, Secret, Team
from teams.refusals import Conflict, Refused

NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]{0,127}"
# Masking a shorter value would blank out ordinary words and numbers in logs.
MIN_CHARACTERS = 8
MAX_BYTES = 64 * 1024
MAX_SECRETS = 200


@transaction.atomic
def set_secret(member: Membership, name: str, value: str) -> tuple[Secret, bool]:
    """The secret, and whether it is new."""
    require_role(member, Role.MEMBER)
    _check_name(name)
    _check_value(value)
    Team.objects.select_for_update(no_key=True).get(pk=member.team_id)
    if member.team.secrets.exclude(name=name).count() >= MAX_SECRETS:
        raise Conflict(f"A team can hold {MAX_SECRETS} secrets. Delete one first.", "name")
    secret, created = member.team.secrets.update_or_create(name=name, defaults={"ciphertext": encrypt(value)})
    record(member, "secret.create" if created else "secret.replace", name)
    return secret, created


@transaction.atomic
def delete_secret(member: Membership, name: str) -> None:
    require_role(member, Role.MEMBER)
    get_object_or_404(member.team.secrets, name=name).delete()
    record(member, "secret.delete", name)


def reveal(team: Team, names: Iterable[str]) -> dict[str, str]:
    """The values, for a job's environment and for masking. Refuses a name that is gone or cannot be read."""
    wanted = list(names)
    stored = dict(team.secrets.filter(name__in=wanted).values_list("name", "ciphertext"))
    if missing := [name for name in wanted if name not in stored]:
        raise Refused(f"{team.name} has no secret named {', '.join(missing)}.", "secrets")
    return {name: decrypt(stored[name], f"The secret {name}") for name in wanted}


def _check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise Refused(
            "The name becomes an environment variable: up to 128 letters, digits and underscores, "
            "not starting with a digit.",
            "name",
        )
    if name.startswith("HELDOUT_"):
        raise Refused("Names that start with HELDOUT_ are set by the console. Choose another.", "name")


def _check_value(value: str) -> None:
    # U+FFFD is what the others have become by the time a request is decoded.
    if re.search("[\x00\ud800-\udfff\ufffd]", value):
        raise Refused("An environment variable cannot hold NUL or broken Unicode. Encode the value as base64.", "value")
    if len(value.strip()) < MIN_CHARACTERS:
        raise Refused(
            f"A secret needs at least {MIN_CHARACTERS} characters, or masking it would blank out ordinary text in "
            "logs. Pass a shorter value as an environment variable of the run.",
            "value",
        )
    if len(value.encode()) > MAX_BYTES:
        raise Refused(f"A secret can be at most {MAX_BYTES // 1024} KiB. Pass a larger file as an input.", "value")
