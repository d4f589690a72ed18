"""A typed client for the console's REST API. Every call can be retried without happening twice."""

from heldout.api.capacity import Capacity
from heldout.api.external import BATCH_BYTES, BATCH_EVENTS, JSON_LINES, External
from heldout.api.packages import Packages
from heldout.api.recipes import Recipes
from heldout.api.results import Results
from heldout.api.runs import Runs, is_over
from heldout.api.types import Json

__all__ = ["BATCH_BYTES", "BATCH_EVENTS", "JSON_LINES", "Client", "Json", "is_over"]


class Client(Runs, Results, Recipes, Packages, External, Capacity):
    """`url` and `token` default to HELDOUT_URL and HELDOUT_TOKEN, else to the file that `heldout up` wrote."""
