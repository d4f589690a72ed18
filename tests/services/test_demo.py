"""`heldout demo` when it cannot work. tests/journeys has its success, with the real model."""

import re

import pytest


@pytest.mark.slow
def test_a_model_that_cannot_be_downloaded_ends_the_demo_with_the_reason(new_stack, tmp_path):
    stack = new_stack(env={"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    demo = stack.heldout("demo", "--port", 0, "--exit")
    assert demo.returncode == 1
    assert re.search(r"not available\. Its qualification failed\. .*download", demo.stdout)
    assert "Verdict" not in demo.stdout
    assert stack.processes() == []
