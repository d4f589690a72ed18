import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter

import grimp

from environments.adapters.registry import BUILT_IN, adapter_class, built_in_adapters
from environments.episodes import Environment
from tests.support.commands import ROOT


def test_no_modules_import_each_other_in_a_circle():
    """Imports in functions count too. import-linter's own contract is for whole packages."""
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_each_adapters_folder_declares_its_name_and_class():
    assert tuple(adapter.name for adapter in built_in_adapters()) == BUILT_IN
    assert all(issubclass(adapter_class(name), Environment) for name in BUILT_IN)


def test_the_declarations_load_no_adapter_and_no_library():
    program = "import sys, environments.adapters.registry as r; r.built_in_adapters(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    for adapter in built_in_adapters():
        names = {adapter.name, adapter.package.replace("-", "_"), *adapter.libraries} - sys.stdlib_module_names
        assert not loaded & {adapter.environment.partition(":")[0], *names}
