"""The token's team: its settings, secrets, audit log, members and spending."""

from uuid import UUID

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from pydantic import Field, StrictInt
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, MoneyField, idempotent
from console.filters import AuditFilter, ChargeFilter
from console.web.team import invitation_link
from runs.models import Charge
from runs.protocol.fields import Dollars, DollarsOrZero
from runs.queries.spending import charges_of, spending_of
from teams.actions.members import DEFAULT_DAYS, MAX_DAYS, change_role, invite, remove_member, revoke_invitation
from teams.actions.secrets import delete_secret, set_secret
from teams.actions.teams import change_team
from teams.models import AuditEntry, Invitation, Membership, Role, Secret
from teams.queries import audit_log, invitations_of, members_of, secrets_of
from teams.validation import Body, validated


class TeamSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    is_operator = serializers.BooleanField(help_text="The operator's team manages workers.")
    monthly_budget = MoneyField(allow_null=True)
    default_spending_limit = MoneyField(allow_null=True)


class SecretSerializer(serializers.Serializer):
    name = serializers.CharField()
    updated_at = serializers.DateTimeField()


class AuditEntrySerializer(serializers.Serializer):
    actor = serializers.CharField()
    action = serializers.CharField()
    target = serializers.CharField()
    detail = serializers.DictField()
    created_at = serializers.DateTimeField()


class TeamChanges(Body):
    name: str = Field(default_factory=str)
    monthly_budget: DollarsOrZero | None = None
    default_spending_limit: Dollars | None = None


class SecretValue(Body):
    value: str


class TeamDetail(ApiView):
    write_role = Role.OWNER

    @extend_schema(responses=TeamSerializer)
    def get(self, request: Request) -> Response:
        return Response(TeamSerializer(self.member.team).data)

    @extend_schema(request=TeamChanges, responses=TeamSerializer)
    def patch(self, request: Request) -> Response:
        """A field that is left out stays as it is. Null removes the budget or the default limit."""
        changes = validated(TeamChanges, self.body)
        team = change_team(self.member, **{name: getattr(changes, name) for name in changes.model_fields_set})
        return Response(TeamSerializer(team).data)


class Secrets(ListView):
    """Names only. No route returns a secret's value."""

    queryset = Secret.objects.none()
    serializer_class = SecretSerializer

    def get_queryset(self) -> QuerySet[Secret]:
        return secrets_of(self.member)


class SecretDetail(ApiView):
    @extend_schema(request=SecretValue, responses={200: SecretSerializer, 201: SecretSerializer})
    def put(self, request: Request, name: str) -> Response:
        """Create the secret or replace its value."""
        secret, is_new = set_secret(self.member, name, validated(SecretValue, self.body).value)
        return Response(SecretSerializer(secret).data, status=201 if is_new else 200)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, name: str) -> Response:
        delete_secret(self.member, name)
        return Response(status=204)


class AuditLog(ListView):
    """Newest first."""

    queryset = AuditEntry.objects.none()
    serializer_class = AuditEntrySerializer
    filterset_class = AuditFilter
    ordering_is_unique = True

    def get_queryset(self) -> QuerySet[AuditEntry]:
        return audit_log(self.member)


class MemberSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    username = serializers.CharField(source="user.username")
    role = serializers.ChoiceField(Role.choices)
    created_at = serializers.DateTimeField()


class InvitationSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    role = serializers.ChoiceField(Role.choices)
    note = serializers.CharField()
    invited_by = serializers.CharField(source="invited_by.user.username")
    expires_at = serializers.DateTimeField()


class CreatedInvitationSerializer(InvitationSerializer):
    url = serializers.CharField(help_text="Lets one person join. It is not shown again.")


class RoleChange(Body):
    role: Role


class NewInvitation(RoleChange):
    note: str = ""
    days: StrictInt = Field(DEFAULT_DAYS, ge=1, le=MAX_DAYS)


class Members(ListView):
    queryset = Membership.objects.none()
    serializer_class = MemberSerializer

    def get_queryset(self) -> QuerySet[Membership]:
        return members_of(self.member)


class MemberDetail(ApiView):
    write_role = Role.VIEWER

    @extend_schema(request=RoleChange, responses=MemberSerializer)
    def patch(self, request: Request, member_id: UUID) -> Response:
        """For owners. A team always keeps one owner."""
        changed = change_role(self.member, member_id, validated(RoleChange, self.body).role)
        return Response(MemberSerializer(changed).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, member_id: UUID) -> Response:
        """Owners remove anyone, and anyone may leave. The member's tokens stop working; their runs stay."""
        remove_member(self.member, member_id)
        return Response(status=204)


class Invitations(ListView):
    """Open invitations, for owners."""

    write_role = Role.OWNER
    queryset = Invitation.objects.none()
    serializer_class = InvitationSerializer

    def get_queryset(self) -> QuerySet[Invitation]:
        return invitations_of(self.member)

    @extend_schema(request=NewInvitation, responses={201: CreatedInvitationSerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        """For owners."""
        invitation, key = invite(self.member, **validated(NewInvitation, self.body).model_dump())
        return Response({**InvitationSerializer(invitation).data, "url": invitation_link(key)}, status=201)


class InvitationDetail(ApiView):
    write_role = Role.OWNER

    @extend_schema(responses={204: None})
    def delete(self, request: Request, invitation_id: UUID) -> Response:
        revoke_invitation(self.member, invitation_id)
        return Response(status=204)


class SpendingSerializer(serializers.Serializer):
    month = serializers.DateField()
    budget = MoneyField(allow_null=True)
    quota = MoneyField(allow_null=True, help_text="The operator's cap. The lower of this and the budget applies.")
    spent = MoneyField()
    reserved = MoneyField(help_text="What the runs that may still have a process could yet spend.")
    available = MoneyField(allow_null=True)


class ChargeSerializer(serializers.Serializer):
    run = serializers.UUIDField(source="run_id", allow_null=True, help_text="Null for Try it and grader checks.")
    endpoint = serializers.CharField(allow_blank=True, help_text="Whose tokens it is for. Empty for a worker's time.")
    prompt_tokens = serializers.IntegerField(allow_null=True, help_text="As far as the endpoint reported them.")
    completion_tokens = serializers.IntegerField(allow_null=True)
    worker = serializers.UUIDField(source="worker_id")
    worker_name = serializers.CharField(source="worker.name")
    month = serializers.DateField()
    seconds = serializers.FloatField()
    price_per_hour = MoneyField()
    amount = MoneyField()


class Spending(ApiView):
    @extend_schema(responses=SpendingSerializer)
    def get(self, request: Request) -> Response:
        """The team's money in this calendar month (UTC)."""
        return Response(SpendingSerializer(spending_of(self.member.team)).data)


class Charges(ListView):
    """One for each run and calendar month, and one more for each endpoint that it used. Newest first."""

    queryset = Charge.objects.none()
    serializer_class = ChargeSerializer
    filterset_class = ChargeFilter

    def get_queryset(self) -> QuerySet[Charge]:
        return charges_of(self.member.team)
