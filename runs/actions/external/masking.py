from contextlib import suppress

from runs.actions.ingest.rows import select_rows
from runs.runtimes.masking import Masker
from teams.encryption import decrypt
from teams.models import Secret, Team
from teams.refusals import Refused


def masker_for(team: Team, token: str) -> Masker:
    """An external job may hold any of the team's secrets, and it does hold the token that it reports with."""
    values = [token]
    for secret in select_rows(Secret, "team_id = %s", team.id):
        # A secret that cannot be read any more must not cost a run its events.
        with suppress(Refused):
            values.append(decrypt(secret["ciphertext"], secret["name"]))
    return Masker(values)
