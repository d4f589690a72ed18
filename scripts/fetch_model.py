"""Puts the quickstart's model in the Hugging Face cache, so that no test spends its time limit on a download."""

import os
import sys

from recipes.definition import find_recipe
from scripts.steps import say
from training.workspace import JobFailure

TRIES = 3


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from training.download import download_model

    recipe = find_recipe("arithmetic-135m")
    assert recipe
    for _ in range(TRIES):
        try:
            download_model(recipe.model)
            return
        except JobFailure as failure:
            say(str(failure))
    sys.exit("The tests need that model. Check the connection to Hugging Face, or HF_ENDPOINT.")


if __name__ == "__main__":
    main()
