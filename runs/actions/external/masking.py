from contextlib import suppress

from runs.runtimes.masking import Masker
from teams.encryption import decrypt
from teams.models import Team
from teams.refusals import Refused


def masker_for(team: Team, token: str) -> Masker:
    """An external job may hold any of the team's secrets, and it does hold the token that it reports with."""
    values = [token]
    for name, ciphertext in team.secrets.values_list("name", "ciphertext"):
        # A secret that cannot be read any more must not cost a run its events.
        with suppress(Refused):
            values.append(decrypt(ciphertext, name))
    return Masker(values)
