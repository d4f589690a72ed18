from datetime import timedelta

from django.utils import timezone

from teams.keys import key_digest, new_key
from teams.models import Membership, SignInLink

LIFETIME = timedelta(hours=24)


def create_sign_in_key(member: Membership) -> str:
    key = new_key()
    SignInLink.objects.filter(expires_at__lt=timezone.now()).delete()
    SignInLink.objects.create(membership=member, digest=key_digest(key), expires_at=timezone.now() + LIFETIME)
    return key


def find_sign_in_link(key: str) -> SignInLink | None:
    links = SignInLink.objects.filter(
        digest=key_digest(key), expires_at__gt=timezone.now(), membership__user__is_active=True
    )
    return links.select_related("membership__user").first()


def spend_sign_in_link(link: SignInLink) -> bool:
    """Of two requests with one link, only one deletes the row."""
    return bool(link.delete()[0])
