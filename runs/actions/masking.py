from contextlib import suppress
from uuid import UUID

from runs.runtimes.masking import Masker
from teams.encryption import decrypt
from teams.models import Secret
from teams.refusals import Refused


def masker_for(team_id: UUID, *others: str) -> Masker:
    """A job may hold any of the team's secrets. An external one also holds the token that it reports with."""
    values = list(others)
    for secret in Secret.objects.filter(team=team_id):
        # A secret that cannot be read any more must not cost a run its events.
        with suppress(Refused):
            values.append(decrypt(secret.ciphertext, secret.name))
    return Masker(values)
