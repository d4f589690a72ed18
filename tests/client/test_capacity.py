"""`heldout quota` and `heldout clusters`, against a real console."""


def test_a_quota_is_set_listed_and_removed(shell):
    try:
        shown = shell.heldout("quota", "set", "default", "--monthly-spending", "$1,000,000.00", "--gpus", "64").stdout
        assert "of $1000000.00" in shown and "0 of 64" in shell.heldout("quota", "ls").stdout
        assert "no team 'Default'" in shell.heldout("quota", "set", "Default", "--gpus", "1", status=2).stderr
    finally:
        lifted = shell.heldout("quota", "set", "default", "--monthly-spending", "none", "--gpus", "none").stdout
    assert " of " not in lifted


def test_a_console_without_clusters_lists_none(shell):
    assert shell.json("clusters") == []
