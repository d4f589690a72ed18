import argparse

from console.cli.options import Commands, add_data_dir
from console.services.errors import ServiceError
from console.services.folder import DataFolder
from heldout.cli.tokens import lifetime


def register(commands: Commands) -> None:
    parser = commands.add_parser("adduser", help="put a user in a team, and print a sign-in link and an API token")
    parser.add_argument("name", metavar="NAME", help="alone, it lets a user back in and changes nothing else")
    parser.add_argument("--team", metavar="T", help="created if it does not exist; default: the user's first")
    parser.add_argument("--role", choices=["owner", "member", "viewer"], help="default: the user's present one")
    parser.add_argument("--new-team", action="store_true", help="create T even if a renamed team once had that name")
    parser.add_argument(
        "--token-days", metavar="N", type=lifetime, default=argparse.SUPPRESS, help="or never; default: 90"
    )
    add_data_dir(parser)
    parser.set_defaults(handler=adduser)


def adduser(args: argparse.Namespace) -> int:
    from console.services.database import load_django, migrate, running_database

    folder = DataFolder.locate(args.data_dir)
    with running_database(folder):
        load_django(folder)
        migrate()
        _add(args)
    return 0


def _add(args: argparse.Namespace) -> None:
    from django.db import transaction

    from console.services.access import sign_in_link
    from teams.actions.accounts import add_user
    from teams.actions.tokens import DEFAULT_DAYS, create_token
    from teams.models import Role
    from teams.refusals import Refused

    try:
        with transaction.atomic():
            member, notes = add_user(args.name, args.team, args.role and Role(args.role), new_team=args.new_team)
            token, key = create_token(member, "adduser", getattr(args, "token_days", DEFAULT_DAYS))
    except Refused as refusal:
        raise ServiceError(refusal.message) from None
    print(*notes, f"{member.user.username} has the {member.role} role in {member.team.name}.", sep="\n")
    print(f"This link signs them in, once:\n{sign_in_link(member)}")
    expiry = f"expires on {token.expires_at:%Y-%m-%d}" if token.expires_at else "never expires"
    print(f"Their API token, which {expiry} and is not shown again:\n{key}")
