import shutil

import pytest

from environments.harnesses.install import add_definition
from scripts.install_harnesses import ONE_FOR_EACH_API
from tests.support.harnesses import harness_folder_with

# An agent of the tests' own, for behaviour that no real one shows on demand. It runs on Pi's Node.
OWN = """
extends = "pi"
title = "Scripted agent"
command = ["${{install}}/bin/node", "${{home}}/agent.mjs", "${{instruction}}"]

[files]
"agent.mjs" = '''
import {{ execSync }} from "node:child_process";
const url = "${{url}}", headers = {{ authorization: "Bearer ${{key}}", "content-type": "application/json" }};
const bash = [{{ type: "function", function: {{ name: "bash", parameters: {{}} }} }}];
const task = {{ role: "user", content: process.argv[2] }};
async function ask(messages, tools) {{
  const body = JSON.stringify({{ messages, tools }});
  const response = await fetch(url + "/v1/chat/completions", {{ method: "POST", headers, body }});
  return (await response.json()).choices[0].message;
}}
function act({{ tool_calls: [call] }}) {{
  const output = execSync(JSON.parse(call.function.arguments).command);
  return {{ role: "tool", tool_call_id: call.id, content: String(output) }};
}}
{script}
'''
"""
SOLVES = "const first = await ask([task], bash); await ask([task, first, act(first)], bash);"


@pytest.fixture(scope="session")
def installed_folder(tmp_path_factory):
    return harness_folder_with(tmp_path_factory.mktemp("harnesses"), *ONE_FOR_EACH_API)


@pytest.fixture
def harnesses(installed_folder, tmp_path, monkeypatch):
    """A host that has one harness for each wire API, and has checked none."""
    folder = shutil.copytree(installed_folder, tmp_path / "harnesses", symlinks=True)
    monkeypatch.setenv("HELDOUT_HARNESSES", str(folder))
    return folder


@pytest.fixture
def own_definition(tmp_path):
    def write(script=SOLVES, name="own"):
        (path := tmp_path / f"{name}.toml").write_text(OWN.format(script=script))
        return path

    return write


@pytest.fixture
def own_harness(harnesses, own_definition):
    return lambda *args, **options: add_definition(own_definition(*args, **options)).name
