"""Cloud sandboxes: the providers that the operator has opened, their prices, and the deletion of what a run has left.

Their libraries are in Harbor's Python, so deletion runs there: `python -m runs.runtimes.cloud PROVIDER RUN`.
"""

import asyncio
import logging
import os
import re
import subprocess
import sys
import time
from decimal import Decimal
from uuid import UUID

from pydantic import BaseModel, PositiveInt

from runs.runtimes.environment import CERTIFICATES, PROXIES, harbor_command, inherited

# With the variable that holds the operator's key.
PROVIDERS = {"e2b": "E2B_API_KEY", "daytona": "DAYTONA_API_KEY", "modal": "MODAL_TOKEN_SECRET"}
PRICES_VARIABLE = "HELDOUT_SANDBOX_PRICES"
# The job's part of its gateway: POST books a sandbox, and DELETE says how long it lasted. No endpoint has this name.
SANDBOXES = "+sandboxes"
RUN_TAG, MODAL_APP = "heldout-run", "heldout"
# Harbor's own label.
SESSION_TAG = "harbor.session_id"
DELETION_TRIES, DELETION_SECONDS = 5, 120
_PRICE = re.compile(r"(\w+)=(\d+(?:\.\d+)?)/(\d+(?:\.\d+)?)")
logger = logging.getLogger(__name__)


class BadPrices(Exception):
    """Its message is for the operator."""


class Booking(BaseModel):
    # A trial keeps its sandbox while a separate verifier judges one of its earlier steps in another.
    trial: str
    cpus: PositiveInt
    memory_mb: PositiveInt
    # The provider deletes the sandbox after so long.
    seconds: PositiveInt

    def price_per_hour(self, provider: str) -> Decimal:
        core, gibibyte = prices()[provider]
        # Some bill whole GiB.
        return self.cpus * core + -(-self.memory_mb // 1024) * gibibyte


def prices() -> dict[str, tuple[Decimal, Decimal]]:
    """In dollars, for an hour of a core and of a GiB of memory."""
    found = {}
    for item in os.environ.get(PRICES_VARIABLE, "").replace(",", " ").split():
        if not ((price := _PRICE.fullmatch(item)) and price[1] in PROVIDERS):
            raise BadPrices(f"{PRICES_VARIABLE} takes entries such as e2b=0.05/0.02, for {', '.join(PROVIDERS)}.")
        found[price[1]] = Decimal(price[2]), Decimal(price[3])
    return found


def offered_providers() -> list[str]:
    """A key alone opens none, since it may be in the worker's environment for another reason."""
    return [provider for provider in prices() if os.environ.get(PROVIDERS[provider])]


def variables_of(provider: str) -> dict[str, str]:
    return inherited(f"{provider.upper()}_*")


def session_prefix(run_id: str) -> str:
    return f"h{run_id.replace('-', '')[-16:]}-"


def clear_sandboxes(provider: str, run_id: UUID) -> None:
    """If the provider cannot be reached, it deletes them itself at the end of the time that the run has paid for."""
    command = harbor_command("runs.runtimes.cloud", provider, str(run_id))
    env = variables_of(provider) | inherited("HOME", *CERTIFICATES, *PROXIES)
    for attempt in range(DELETION_TRIES):
        time.sleep(2**attempt - 1)
        try:
            subprocess.run(command, env=env, stdin=subprocess.DEVNULL, timeout=DELETION_SECONDS, check=True)
        except (OSError, subprocess.SubprocessError) as error:
            logger.warning(
                "The %s sandboxes of run %s could not be deleted: %s", provider, run_id, type(error).__name__
            )
        else:
            return


async def delete_sandboxes(provider: str, run_id: str, session: str | None = None) -> None:
    """All of the run's, or those of one of Harbor's sessions."""
    tags = {RUN_TAG: run_id} | ({SESSION_TAG: session} if session else {})
    if provider == "e2b":
        from e2b import AsyncSandbox, SandboxQuery

        pages, found = AsyncSandbox.list(SandboxQuery(metadata={"session_id": session} if session else None)), []
        while pages.has_next:
            found += await pages.next_items()
        for each in found:
            if each.metadata.get("session_id", "").startswith(session_prefix(run_id)):
                await AsyncSandbox.kill(each.sandbox_id)
    elif provider == "daytona":
        from daytona import AsyncDaytona, ListSandboxesQuery

        async with AsyncDaytona() as daytona:
            for each in [each async for each in daytona.list(ListSandboxesQuery(labels=tags))]:
                if each.state not in ("destroyed", "destroying"):
                    await each.delete()
    else:
        import modal

        app = await modal.App.lookup.aio(MODAL_APP, create_if_missing=True)
        # Harbor makes sandboxes of this kind, which are listed only if it is set.
        os.environ["MODAL_SANDBOX_V2"] = "1"
        for each in [each async for each in modal.Sandbox.list.aio(app_id=app.app_id, tags=tags)]:
            await each.terminate.aio()


if __name__ == "__main__":
    asyncio.run(delete_sandboxes(*sys.argv[1:]))
