from uuid import UUID

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from pydantic import Field, StrictInt
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, idempotent
from console.web.teams.members import invitation_link
from teams.actions.invitations import DEFAULT_DAYS, MAX_DAYS, invite, revoke_invitation
from teams.actions.members import change_role, remove_member
from teams.models import Invitation, Membership, Role
from teams.queries import invitations_of, members_of
from teams.validation import Body, validated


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
