"""Copies a dataset's data files from the hub into the team's uploads. No code of the dataset's is run."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from pydantic import Field, StringConstraints

from environments.actions.task_sets import TaskFile, refusing
from environments.hub import PATIENCE_SECONDS, about_access, team_token
from environments.task_sets.dataset_files import chosen_files
from environments.task_sets.sources import check_sizes
from runs.actions.uploads import store_upload
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import Body, validated

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=300)]


class HubDataset(Body):
    dataset: Name = Field(description="Such as openai/gsm8k.")
    config: Name | None = Field(None, description="A configuration, or the path of one data file.")
    test_split: Name | None = Field(None, description="The split to hold out, where several could be.")
    revision: Name | None = Field(None, description="A branch, tag or commit.")


def fetch_dataset(member: Membership, body: object) -> list[TaskFile]:
    require_role(member, Role.MEMBER)
    request, token = validated(HubDataset, body), team_token(member.team)
    name = re.sub(r"^(?:https://(?:huggingface|hf)\.co/|hf://)datasets/", "", request.dataset).strip("/")
    # Imported here, because it would add a third of a second to every start.
    from huggingface_hub import HfApi

    with _explained(name, request.revision, token):
        found = HfApi(token=token or False).dataset_info(
            name, revision=request.revision, files_metadata=True, timeout=PATIENCE_SECONDS
        )
    sizes = {file.rfilename: file.size or 0 for file in found.siblings or []}
    with refusing(Refused, "dataset"):
        card = found.card_data and found.card_data.get("configs")
        files = chosen_files(list(sizes), card, request.config, request.test_split)
    fetched, commit = [], found.sha or ""
    for path, split in files.items():
        with refusing(TooLarge, "dataset"):
            check_sizes([sizes[each] for each in files])
        with _explained(name, request.revision, token):
            content = _download(name, commit, path, token)
        sizes[path] = len(content)
        upload = store_upload(member, f"{name}@{commit[:12]}/{path}", io.BytesIO(content))
        fetched.append(TaskFile(upload=upload.id, split=split))
    return fetched


def _download(name: str, commit: str, path: str, token: str | None) -> bytes:
    """Not through the hub's cache, which every team would share."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url, headers = hf_hub_url(name, path, repo_type="dataset", revision=commit), build_hf_headers(token=token or False)
    content = bytearray()
    with get_session().stream("GET", url, headers=headers, timeout=PATIENCE_SECONDS) as response:
        hf_raise_for_status(response)
        for block in response.iter_bytes():
            content += block
            with refusing(TooLarge, "dataset"):
                check_sizes([len(content)])
    return bytes(content)


@contextmanager
def _explained(name: str, revision: str | None, token: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Refused:
        raise
    except errors.HFValidationError:
        raise Refused(f"{name!r} is not a dataset's name. Write it like openai/gsm8k.", "dataset") from None
    except errors.GatedRepoError:
        raise Refused(f"{name} is gated. Accept its terms on the hub. {about_access(token)}", "dataset") from None
    except errors.RepositoryNotFoundError:
        raise Refused(f"The hub has no dataset {name}, or it is private. {about_access(token)}", "dataset") from None
    except errors.RevisionNotFoundError:
        raise Refused(f"{name} has no branch, tag or commit {revision!r}.", "revision") from None
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise Refused(f"The hub refused to give {name}. {about_access(token)}", "dataset") from None
        cause = f"HTTP {status}" if status else type(error).__name__
        raise Conflict(f"The hub did not give {name} ({cause}). Try again, or upload its files.", "dataset") from None
