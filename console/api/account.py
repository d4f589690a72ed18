"""The token's user: password, tokens and teams."""

from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from pydantic import Field, StrictInt
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, idempotent
from teams.actions.credentials import (
    DEFAULT_DAYS,
    MAX_DAYS,
    confirm_password,
    create_token,
    find_token,
    revoke_token,
    set_password,
)
from teams.actions.members import accept_invitation
from teams.actions.teams import create_team
from teams.models import Membership, Role, Token
from teams.queries import memberships_of, tokens_of
from teams.validation import Body, validated

SHOWN_ONCE = "Not shown again: only its hash is stored."


class AccountSerializer(serializers.Serializer):
    member_id = serializers.UUIDField(source="id")
    username = serializers.CharField(source="user.username")
    team_id = serializers.UUIDField()
    team = serializers.CharField(source="team.name")
    role = serializers.ChoiceField(Role.choices)


class EnteredTeamSerializer(AccountSerializer):
    token = serializers.CharField(help_text=f"A token for that team, for up to {DEFAULT_DAYS} days. {SHOWN_ONCE}")


class TokenSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    username = serializers.CharField(source="membership.user.username")
    prefix = serializers.CharField()
    created_at = serializers.DateTimeField()
    last_used_at = serializers.DateTimeField(allow_null=True, help_text="To within a minute.")
    expires_at = serializers.DateTimeField(allow_null=True, help_text="Null if it never expires.")
    expired = serializers.BooleanField(source="is_expired")


class CreatedTokenSerializer(TokenSerializer):
    token = serializers.CharField(help_text=SHOWN_ONCE)


class Named(Body):
    name: str


class NewToken(Named):
    days: StrictInt | None = Field(DEFAULT_DAYS, ge=1, le=MAX_DAYS, description="Until it expires. Null for never.")


class PasswordChange(Body):
    current_password: str
    new_password: str


class Acceptance(Body):
    url: str = Field(description="The invitation link.")


class Account(ApiView):
    @extend_schema(responses=AccountSerializer)
    def get(self, request: Request) -> Response:
        """Whose token this is."""
        return Response(AccountSerializer(self.member).data)


class Password(ApiView):
    write_role = Role.VIEWER

    @extend_schema(request=PasswordChange, responses={204: None})
    def post(self, request: Request) -> Response:
        """Signs the account out of every browser. A first password is set after opening a sign-in link."""
        change = validated(PasswordChange, self.body)
        confirm_password(request._request, self.member.user, change.current_password)
        set_password(self.member, change.new_password)
        return Response(status=204)


class Teams(ListView):
    """The user's teams. A token acts in only one of them."""

    write_role = Role.OWNER
    queryset = Membership.objects.none()
    serializer_class = AccountSerializer

    def get_queryset(self) -> QuerySet[Membership]:
        return memberships_of(self.member.user)

    @extend_schema(request=Named, responses={201: EnteredTeamSerializer})
    @idempotent
    @transaction.atomic
    def post(self, request: Request) -> Response:
        """Create a team and become its owner. For owners."""
        return _membership_with_token(
            create_team(self.member, validated(Named, self.body).name), find_token(self.token)
        )


class Join(ApiView):
    write_role = Role.VIEWER

    @extend_schema(request=Acceptance, responses={201: EnteredTeamSerializer})
    @idempotent
    @transaction.atomic
    def post(self, request: Request) -> Response:
        """Accept an invitation to another team."""
        key = validated(Acceptance, self.body).url.strip().rstrip("/").rpartition("/")[2]
        return _membership_with_token(accept_invitation(self.member.user, key), find_token(self.token))


class Tokens(ListView):
    """The user's tokens in this team. An owner sees everyone's."""

    write_role = Role.VIEWER
    queryset = Token.objects.none()
    serializer_class = TokenSerializer

    def get_queryset(self) -> QuerySet[Token]:
        return tokens_of(self.member)

    @extend_schema(request=NewToken, responses={201: CreatedTokenSerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        """A new token for this user in this team. It expires no later than the token that asks for it."""
        asked = validated(NewToken, self.body)
        token, key = create_token(self.member, asked.name, asked.days, maker=find_token(self.token))
        return Response({**TokenSerializer(token).data, "token": key}, status=201)


class TokenDetail(ApiView):
    write_role = Role.VIEWER

    @extend_schema(responses={204: None})
    def delete(self, request: Request, token_id: UUID) -> Response:
        """Revoke a token. It stops working at once."""
        revoke_token(self.member, token_id)
        return Response(status=204)


def _membership_with_token(member: Membership, maker: Token | None) -> Response:
    _, key = create_token(member, "First token", maker=maker)
    return Response({**AccountSerializer(member).data, "token": key}, status=201)
