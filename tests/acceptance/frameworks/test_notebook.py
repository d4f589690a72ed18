"""The environment is Heldout's own. Its scripted player answers with what pandas prints, which tests the answers."""

from environments.check import check_environment
from environments.host.client import HostedEnvironment
from tests.acceptance.frameworks import kit


def test_a_scripted_player_passes_a_silent_one_fails_and_the_check_finds_nothing():
    with HostedEnvironment("notebook", "tables") as hosted:
        kit.assert_silent_fails(hosted, kit.first_tasks(hosted, 10))
        findings = {each.key: each.result for each in check_environment(hosted, sample=10).findings}
    assert findings == dict.fromkeys(("right", "junk", "constant", "deterministic", "distinct"), "passed") | {
        "near": "skipped"
    }


def test_the_real_model_completes_all_three_phases():
    kit.assert_three_phases(None, "notebook", "tables")
