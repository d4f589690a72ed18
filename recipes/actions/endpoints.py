"""A team's endpoints, and the charges for their tokens."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated
from uuid import UUID

from django.db import transaction
from django.db.models import F
from pydantic import Field, StringConstraints

from environments.adapters.hosts import ENDPOINT_HOSTS, AddressRefused, allowed_address
from recipes.queries.endpoints import get_endpoint
from runs.actions.locks import lock_run
from runs.models import Charge, Run
from runs.protocol.endpoints import LimitReached
from runs.protocol.fields import DollarsOrZero, Label
from runs.protocol.spec import KILL_MARGIN_SECONDS, cost_of, money_text
from runs.protocol.text import storable
from runs.queries.spending import spending_of, this_month
from teams.access import require_role
from teams.actions.audit import record
from teams.actions.secrets import MIN_CHARACTERS
from teams.keys import encrypt
from teams.models import Endpoint, Membership, Role, Team
from teams.refusals import Conflict, Refused
from teams.validation import Body, validated

MAX_ENDPOINTS = 100
# A reservation brings the run's deadline forward, so many at once must leave it time to see them corrected.
SPARE_SECONDS = 60
_SECRET_NAME = re.compile(r"[A-Z]+(_[A-Z0-9]+)+")


class NewEndpoint(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$", description="As in endpoint:NAME.")]
    url: Annotated[
        str,
        StringConstraints(strip_whitespace=True, max_length=500),
        Field(description=f"Such as https://host/v1. The operator must list its host in {ENDPOINT_HOSTS}."),
    ]
    model: Annotated[Label, Field(description="As the server names it.")]
    secret: Annotated[
        Annotated[str, StringConstraints(strip_whitespace=True, max_length=4096)] | None,
        Field(description="Its API key, or the name of one of the team's secrets that holds the key."),
    ] = None
    input_price: Annotated[DollarsOrZero, Field(description="US dollars for a million prompt tokens.")]
    output_price: Annotated[DollarsOrZero, Field(description="US dollars for a million completion tokens.")]


@transaction.atomic
def create_endpoint(member: Membership, body: object) -> Endpoint:
    """Nothing changes one afterwards: another URL would be sent its key, and a lower price would escape the budget."""
    require_role(member, Role.MEMBER)
    new = validated(NewEndpoint, storable(body))
    try:
        url = allowed_address(new.url, ENDPOINT_HOSTS).geturl().removesuffix("/chat/completions")
    except AddressRefused as refusal:
        raise Refused(str(refusal), "url") from None
    team = Team.objects.select_for_update(no_key=True).get(pk=member.team_id)
    if team.endpoints.filter(name=new.name).exists():
        raise Conflict(f"The team has an endpoint named {new.name}. To change it, delete it first.", "name")
    if team.endpoints.count() >= MAX_ENDPOINTS:
        raise Conflict(f"A team can have {MAX_ENDPOINTS} endpoints. Delete one first.", "name")
    fields = new.model_dump(exclude={"secret"}) | {"url": url}
    endpoint = team.endpoints.create(**fields, **_key_fields(team, new.secret))
    prices = {"input_price": money_text(new.input_price), "output_price": money_text(new.output_price)}
    record(member, "endpoint.create", new.name, url=url, model=new.model, **prices)
    return endpoint


def _key_fields(team: Team, secret: str | None) -> dict[str, object]:
    if not secret:
        return {}
    if team.secrets.filter(name=secret).exists():
        return {"secret_name": secret}
    if _SECRET_NAME.fullmatch(secret):
        raise Refused("The team has no secret of that name. Set it first, or give the key itself.", "secret")
    if not re.fullmatch(f"[!-~]{{{MIN_CHARACTERS},}}", secret):
        sentence = f"A key is at least {MIN_CHARACTERS} letters, digits and signs, with no space."
        raise Refused(f"{sentence} Leave it out if the server needs none.", "secret")
    return {"key_ciphertext": encrypt(secret)}


@transaction.atomic
def delete_endpoint(member: Membership, name: str) -> None:
    endpoint = get_endpoint(member, name)
    require_role(member, Role.MEMBER)
    record(member, "endpoint.delete", endpoint.name, url=endpoint.url)
    endpoint.delete()


class Account:
    """Who pays for tokens. Try it and grader checks have no run, but a limit of their own within the team's budget."""

    def __init__(self, team_id: UUID, worker_id: UUID, limit: Decimal) -> None:
        self._team_id, self._worker_id, self._limit = team_id, worker_id, limit
        self.spent = Decimal(0)

    def reserve(self, endpoint: str, amount: Decimal, alone: bool) -> Charge:
        """Charges the most that a request can cost, or raises `LimitReached`. `alone` if no other is in flight."""
        _require_room(endpoint, amount, self._limit - self.spent, "the spending limit")
        with transaction.atomic():
            team = Team.objects.select_for_update(no_key=True).get(pk=self._team_id)
            spending = spending_of(team)
            _require_room(endpoint, amount, spending.available, spending.cap_name)
            _add(charge := _token_charge(endpoint, team=team, worker_id=self._worker_id), amount)
        self.spent += amount
        return charge

    def settle(self, charge: Charge, change: Decimal, prompt_tokens: int, completion_tokens: int) -> None:
        """Corrects a reservation to what the request did cost."""
        _add(charge, change, prompt_tokens, completion_tokens)
        self.spent += change


class RunAccount(Account):
    """Tokens and worker time come from one limit. `on_change` moves the run's deadline, before a request is sent."""

    def __init__(self, run: Run, elapsed: Callable[[], float], on_change: Callable[[], None]) -> None:
        self._run_id, self._elapsed, self._on_change = run.id, elapsed, on_change
        self._stop_seconds = (run.grace_seconds or 0) + KILL_MARGIN_SECONDS

    def reserve(self, endpoint: str, amount: Decimal, alone: bool) -> Charge:
        with transaction.atomic():
            run = lock_run(self._run_id)
            if run.released_at:
                raise LimitReached("The run has ended.")
            assert run.spending_limit and run.price_per_hour is not None
            seconds = self._elapsed() + self._stop_seconds + (0 if alone else SPARE_SECONDS)
            left = run.spending_limit - run.token_cost - cost_of(seconds, run.price_per_hour)
            _require_room(endpoint, amount, left, "the spending limit")
            _add(charge := _token_charge(endpoint, run=run, worker_id=run.worker_id), amount)
        self._on_change()
        return charge

    def settle(self, charge: Charge, change: Decimal, prompt_tokens: int, completion_tokens: int) -> None:
        with transaction.atomic():
            # Once a run is released, its bill stands.
            if lock_run(self._run_id).released_at is None:
                _add(charge, change, prompt_tokens, completion_tokens)
        self._on_change()


def _require_room(endpoint: str, amount: Decimal, left: Decimal | None, limit: str) -> None:
    if left is not None and amount > (left := max(left, Decimal(0))):
        sentence = f"A request to {endpoint} could cost ${money_text(amount)}"
        raise LimitReached(f"{sentence}, and ${money_text(left)} of {limit} is left.")


def _token_charge(endpoint: str, **payer: object) -> Charge:
    nothing = dict.fromkeys(("seconds", "price_per_hour", "amount", "prompt_tokens", "completion_tokens"), 0)
    return Charge.objects.get_or_create(endpoint=endpoint, month=this_month(), defaults=nothing, **payer)[0]


def _add(charge: Charge, amount: Decimal, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
    Charge.objects.filter(pk=charge.pk).update(
        amount=F("amount") + amount,
        prompt_tokens=F("prompt_tokens") + prompt_tokens,
        completion_tokens=F("completion_tokens") + completion_tokens,
    )
    if charge.run_id:
        Run.with_deleted.filter(pk=charge.run_id).update(token_cost=F("token_cost") + amount, cost=F("cost") + amount)
