"""Installs an adapter as a third party would ship it: a module, and a distribution that names it in an entry point."""

import sys
from textwrap import dedent


def install_adapter(folder, monkeypatch, name, source):
    """`source` defines the class `Adapter`, and has all of `environments.episodes` and `Outcome` in scope."""
    site, module = folder / f"site-{name}", f"adapter_{name}"
    metadata = site / f"{module}-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[heldout.environments]\n{name} = {module}:Adapter\n")
    (site / f"{module}.py").write_text("from environments.episodes import *\n" + dedent(source))
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
