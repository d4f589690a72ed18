"""Installs the MLflow server that the benchmark compares with, in an environment of its own in .tools."""

import sys

from scripts.steps import ROOT, say, succeeds

VERSION = "3.18.2"
# The driver that MLflow's documentation names for Postgres.
REQUIREMENTS = [f"mlflow=={VERSION}", "psycopg2-binary"]
HOME = ROOT / ".tools" / "mlflow"
PYTHON = HOME / "bin" / "python"


def main() -> None:
    stamp, wanted = HOME / "installed", f"{' '.join(REQUIREMENTS)} in {HOME.resolve()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    say(f"Installing MLflow {VERSION} in .tools")
    uv = [sys.executable, "-m", "uv", "--system-certs", "--quiet"]
    created = succeeds(*uv, "venv", "--clear", "--python", sys.executable, HOME)
    if not (created and succeeds(*uv, "pip", "install", "--compile-bytecode", "--python", PYTHON, *REQUIREMENTS)):
        sys.exit("MLflow could not be installed; uv's reason is above.")
    stamp.write_text(wanted)


if __name__ == "__main__":
    main()
