"""The shipped vision recipe at full size, on the real model. Run with `-s` to see its figures."""

import pytest

RECIPE, HOUR = "formulas-256m", 3600
pytestmark = pytest.mark.timeout(2 * HOUR)


def test_smolvlm_learns_to_read_formulas(consoles):
    """docs/reference/measurements.md lists the runs that met the held-out tasks, and what was changed between them."""
    stack = consoles.make().start()
    api = stack.api
    qualification = api.post(f"recipes/{RECIPE}/qualify/").json()
    api.comparison(qualification, HOUR)
    print(api.log(qualification))
    run = api.launch(recipe=RECIPE, settings={"seed": 2})
    comparison, run = api.comparison(run, HOUR), api.run(run)
    print(api.log(run), comparison, sep="\n")
    assert (comparison["verdict"], comparison["trust"], comparison["pairs"]) == ("improved", "verified", 200)
    consoles.destroy(stack)
