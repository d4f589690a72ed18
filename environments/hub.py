"""Access to the Hugging Face hub is with the team's token, and never the operator's."""

from teams.actions.secrets import reveal
from teams.models import Team
from teams.queries import secret_names

TOKEN_SECRET = "HF_TOKEN"
TIMEOUT_SECONDS = 20


def team_token(team: Team) -> str | None:
    return reveal(team, [TOKEN_SECRET])[TOKEN_SECRET].strip() if TOKEN_SECRET in secret_names(team) else None


def about_access(token: str | None) -> str:
    if token:
        return f"The team's {TOKEN_SECRET} secret does not give access to it."
    return f"Save a token that can read it as the team's secret {TOKEN_SECRET}."
