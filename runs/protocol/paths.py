"""The rule for every path that names something inside a run's folder."""

from runs.protocol.text import storable_text

MAX_PATH_BYTES = 1024
# Where a file goes that is stored after its run has ended, if an output has its name already.
LATER_FOLDER = "_later/"


def inner_path(path: str) -> str:
    """The path without `.` parts or doubled slashes. Raises ValueError if it could leave the folder."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts or not parts:
        raise ValueError("must be a relative path inside the run's folder, without '..'")
    if storable_text(path) != path or len(path.encode()) > MAX_PATH_BYTES:
        raise ValueError(f"must be valid text of at most {MAX_PATH_BYTES} bytes")
    return "/".join(parts)
