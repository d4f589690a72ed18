import io
import os
from pathlib import Path

from runs.actions.storage import store


def test_a_stored_file_and_the_way_to_it_are_flushed_to_disk(settings, tmp_path, monkeypatch):
    settings.MEDIA_ROOT, flushed = tmp_path, {}
    monkeypatch.setattr(os, "fsync", lambda file: flushed.update({os.fstat(file).st_ino: os.fstat(file).st_size}))
    for changed in (("", "runs", "runs/1"), ("runs/1",)):
        flushed.clear()
        key = store("runs/1", "model", io.BytesIO(b"weights")).key
        assert flushed.pop((tmp_path / key).stat().st_ino) == len(b"weights")
        assert flushed.keys() == {Path(tmp_path, folder).stat().st_ino for folder in changed}
