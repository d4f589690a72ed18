import os
import sys

from tests.support.commands import ROOT, run_command


def test_djangos_deployment_check_is_clean_behind_a_tls_proxy():
    command = (sys.executable, ROOT / "manage.py", "check", "--deploy", "--fail-level", "WARNING")
    checked = run_command(*command, env={**os.environ, "HELDOUT_PUBLIC_URL": "https://heldout.example"})
    assert (checked.returncode, checked.stdout) == (0, "System check identified no issues (3 silenced).\n"), checked
