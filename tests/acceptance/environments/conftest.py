import os

# No package holds OpenEnv's own servers, so their tests exist only where a checkout of OpenEnv is named.
CHECKOUT = "HELDOUT_TEST_OPENENV_CHECKOUT"
collect_ignore = [] if os.environ.get(CHECKOUT) else ["test_openenv_servers.py"]


def pytest_terminal_summary(terminalreporter):
    if collect_ignore:
        terminalreporter.write_line(f"OpenEnv's own servers were not tested. Name a checkout of OpenEnv in {CHECKOUT}.")
