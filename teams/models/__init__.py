from teams.models.audit import AuditEntry
from teams.models.invitation import Invitation
from teams.models.secret import Secret
from teams.models.sign_in_link import SignInLink
from teams.models.submission import Submission
from teams.models.team import Membership, Role, Team
from teams.models.token import Token
from teams.models.user import User

__all__ = [
    "AuditEntry",
    "Invitation",
    "Membership",
    "Role",
    "Secret",
    "SignInLink",
    "Submission",
    "Team",
    "Token",
    "User",
]
