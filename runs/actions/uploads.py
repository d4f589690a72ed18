from django.core.files.storage import default_storage

from runs.actions.storage import Readable, store
from runs.models import Upload
from runs.protocol.paths import inner_path
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Refused


def store_upload(member: Membership, name: str, source: Readable, size: int = 0) -> Upload:
    require_role(member, Role.MEMBER)
    try:
        name = inner_path(name)
    except ValueError as error:
        raise Refused(f"An upload's name {error}.", "name") from None
    stored = store(f"teams/{member.team_id}/uploads", name, source, size)
    # The same file keeps its id, so that a launch repeated with its idempotency key has the same body.
    earlier = member.team.uploads.filter(path=name, sha256=stored.sha256).first()
    if earlier and default_storage.exists(earlier.key):
        default_storage.delete(stored.key)
        return earlier
    return Upload.objects.create(team=member.team, **stored.model_dump())
