"""Users, teams, their credentials and the audit log."""

import uuid

from django.conf import settings
from django.contrib.auth.models import AbstractUser
from django.db import models
from django.utils import timezone


class User(AbstractUser):
    """An account. It has no usable password until its owner sets one."""


class Role(models.TextChoices):
    """In order of increasing rights."""

    VIEWER = "viewer"
    MEMBER = "member"
    OWNER = "owner"


class Team(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=100, unique=True)
    # The team of whoever runs this console. It manages workers and may run unsandboxed commands.
    is_operator = models.BooleanField(default=False)
    monthly_budget = models.DecimalField(max_digits=15, decimal_places=6, null=True)
    default_spending_limit = models.DecimalField(max_digits=15, decimal_places=6, null=True)
    created_at = models.DateTimeField(auto_now_add=True)


class Quota(models.Model):
    """What the operator allows a team. Null is no limit, and a team with no limit at all has no row."""

    team = models.OneToOneField(Team, models.CASCADE, primary_key=True, related_name="quota")
    monthly_spending = models.DecimalField(max_digits=15, decimal_places=6, null=True)
    # At once.
    gpus = models.PositiveIntegerField(null=True)
    runs = models.PositiveIntegerField(null=True)


class Membership(models.Model):
    """One user in one team: the actor of every action."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="memberships")
    team = models.ForeignKey(Team, models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=10, choices=Role)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "team"], name="one_membership_per_team")]

    def has_role(self, role: Role) -> bool:
        return Role.values.index(self.role) >= Role.values.index(role)

    @property
    def can_launch(self) -> bool:
        return self.has_role(Role.MEMBER)

    @property
    def is_owner(self) -> bool:
        return self.role == Role.OWNER


class Invitation(models.Model):
    """Lets one person join a team. Using or revoking it deletes it; the audit log remembers."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, models.CASCADE, related_name="invitations")
    invited_by = models.ForeignKey(Membership, models.CASCADE, related_name="invitations")
    role = models.CharField(max_length=10, choices=Role)
    note = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField()


class Secret(models.Model):
    """A value that jobs receive as an environment variable, and that no page or route returns."""

    team = models.ForeignKey(Team, models.CASCADE, related_name="secrets")
    name = models.CharField(max_length=128)
    ciphertext = models.BinaryField()
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "name"], name="one_secret_per_name")]


class Endpoint(models.Model):
    """An OpenAI-compatible server. No job receives its key."""

    team = models.ForeignKey(Team, models.CASCADE, related_name="endpoints")
    name = models.CharField(max_length=64)
    url = models.CharField(max_length=500)
    model = models.CharField(max_length=200)
    # Its own key, or the team's secret that holds one, or neither.
    key_ciphertext = models.BinaryField(null=True)
    secret_name = models.CharField(max_length=128, null=True)
    # For a million tokens.
    input_price = models.DecimalField(max_digits=15, decimal_places=6)
    output_price = models.DecimalField(max_digits=15, decimal_places=6)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "name"], name="one_endpoint_per_name")]

    @property
    def has_key(self) -> bool:
        return bool(self.key_ciphertext or self.secret_name)


class Token(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    membership = models.ForeignKey(Membership, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True)
    # Enough of the token to recognise it in a list.
    prefix = models.CharField(max_length=12)
    created_at = models.DateTimeField(auto_now_add=True)
    last_used_at = models.DateTimeField(null=True)
    # Null for a token that never expires.
    expires_at = models.DateTimeField(null=True)
    revoked_at = models.DateTimeField(null=True)

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()


class SignInLink(models.Model):
    """Signs its holder in once, so that no account needs a default password."""

    membership = models.ForeignKey(Membership, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()


class Submission(models.Model):
    """A form that was sent, and its answer, so that sending it again does nothing twice."""

    digest = models.CharField(max_length=64, primary_key=True)
    # Where the answer led, or the address of the page that it was. Null until there is an answer.
    location = models.TextField(null=True)
    # It may show a new token, so it is encrypted with a key that only the form's sender can supply.
    page = models.BinaryField(null=True)
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)


class AuditEntry(models.Model):
    team = models.ForeignKey(Team, models.CASCADE, related_name="audit_entries")
    # Names, not keys, so that an entry outlives what it speaks of.
    actor = models.CharField(max_length=150)
    action = models.CharField(max_length=50)
    target = models.CharField(max_length=256)
    detail = models.JSONField(default=dict)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        indexes = [models.Index(fields=["team", "-id"], name="audit_by_team")]
