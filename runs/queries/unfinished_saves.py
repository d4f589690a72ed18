"""Finds the save that a job was in the middle of when it ended, and the last whole one.

Nothing marks a save as finished, so this goes by evidence: a file that was open, shrank or ends too soon, and a folder
of which only a part was written. In doubt the older version wins, since the newer is only moved aside.
"""

import mimetypes
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from posixpath import basename, dirname

from heldout.files import UNFINISHED_FOLDER
from runs.models import EarlierOutput, Output, Run
from runs.models.files import OutputVersion

# From one save to the next, a checkpoint's size hardly changes.
SHRUNK = 0.9
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_LOG = re.compile(r"\.(log|out|err|jsonl|csv|tsv|wandb)$|tfevents")
_WRITTEN_ONCE = re.compile(r"conf|args|param|readme|token|vocab", re.IGNORECASE)
# Numbered folders that stand side by side, and do not follow one another.
_SIDE_BY_SIDE = re.compile(r"rank|shard|node|worker|gpu|part|seed|fold|trial|lr", re.IGNORECASE)

Files = Mapping[str, OutputVersion]


@dataclass(frozen=True)
class Rollback:
    unfinished: list[Output]
    restored: list[EarlierOutput]


def plan_rollback(run: Run, *, crashed: bool) -> Rollback:
    """Without `crashed` the job exited with code 0, so it probably finished what it had begun."""
    current = {output.path: output for output in run.outputs.exclude(path__startswith=UNFINISHED_FOLDER)}
    earlier = {output.path: output for output in run.earlier_outputs.all()}
    # What a resumed run was handed needs no restoring: the next is handed it too.
    handed = {
        file["path"]: EarlierOutput(written_at=run.created_at, writing=False, **file)
        for file in (run.spec or {}).get("resume") or []
    }
    unfinished = _Saves(current, handed | earlier, crashed).unfinished()
    whole = {path: output for path, output in current.items() if path not in unfinished}
    successors = _latest_by_series(output for path, output in whole.items() if path not in earlier)
    # Renaming keeps a file's time. A temporary name is the longer one.
    lengths = {(output.sha256, output.written_at): len(path) for path, output in whole.items()}
    restored = [
        old
        for path, old in earlier.items()
        if path not in whole
        and not _is_superseded(old, successors)
        and lengths.get((old.sha256, old.written_at), len(path)) >= len(path)
    ]
    return Rollback([current[path] for path in sorted(unfinished)], restored)


class _Saves:
    def __init__(self, current: Files, earlier: Files, crashed: bool) -> None:
        self._current = {path: file for path, file in current.items() if not _LOG.search(path)}
        self._earlier = {path: file for path, file in earlier.items() if not _LOG.search(path)}
        self._all = self._earlier | self._current
        self._crashed = crashed
        self._logs = current.keys() - self._current.keys()

    def unfinished(self) -> set[str]:
        found = {path for path, file in self._current.items() if file.complete is False}
        # For each top folder, when its last whole save was made.
        saved_at: dict[str, datetime] = {}
        for paths, whole in (*self._partial_files(), *self._partial_folders(), *self._mixed_folders()):
            found.update(paths)
            saved_at[_top(whole.path)] = max(whole.written_at, saved_at.get(_top(whole.path), whole.written_at))
        for path, new, old in self._rewritten():
            moment = saved_at.get(_top(path))
            if moment and _is_nearer(old, new, moment):
                found.add(path)
        return found

    def _rewritten(self) -> Iterator[tuple[str, OutputVersion, OutputVersion]]:
        return ((path, new, self._earlier[path]) for path, new in self._current.items() if path in self._earlier)

    def _is_partial(self, new: OutputVersion, old: OutputVersion | None) -> bool:
        if new.complete is False or old is None or (new.complete and new.path.endswith(".json")):
            return new.complete is False
        # An exception in `torch.save` closes the zip properly, with tensors missing.
        if new.size < SHRUNK * old.size:
            return self._crashed or new.writing or bool(new.complete)
        return self._crashed and new.writing and not new.complete

    def _partial_files(self) -> Iterator[tuple[list[str], OutputVersion]]:
        """Each with the whole version before it: under the same name, or under the number before."""
        yield from (([path], old) for path, new, old in self._rewritten() if self._is_partial(new, old))
        series = defaultdict(list)
        for path, file in self._all.items():
            # Text and pictures vary in size.
            if (mimetypes.guess_type(basename(path))[0] or "application/").startswith("application/"):
                series[dirname(path), _pattern(basename(path))].append(file)
        for files in series.values():
            *others, new = sorted(files, key=_order)
            is_new = new.path not in self._earlier and not _SIDE_BY_SIDE.search(basename(new.path))
            if others and is_new and "-of-" not in new.path and self._is_partial(new, others[-1]):
                yield [new.path], others[-1]

    def _partial_folders(self) -> Iterator[tuple[list[str], OutputVersion]]:
        """Such as `checkpoint-200`, beside or after `checkpoint-100`."""
        for folders in self._numbered_folders():
            *_, before, last = sorted(folders, key=lambda name: min(map(_order, folders[name].values())))
            old, new = folders[before], {name: file for name, file in folders[last].items() if isinstance(file, Output)}
            by_pattern = {_pattern(name): file for name, file in old.items()}
            partial = any(
                self._is_partial(file, old.get(name, by_pattern.get(_pattern(name)))) for name, file in new.items()
            )
            lacking = self._crashed and Counter(map(_pattern, old)) - Counter(map(_pattern, new))
            if new and (partial or lacking):
                logs = [path for path in self._logs if path.startswith(f"{last}/")]
                yield [*(file.path for file in new.values()), *logs], max(old.values(), key=_order)

    def _numbered_folders(self) -> list[dict[str, dict[str, OutputVersion]]]:
        """For each series, its folders, and their files by the path inside."""
        series: dict[tuple[str, str], dict[str, dict[str, OutputVersion]]] = defaultdict(lambda: defaultdict(dict))
        for path, file in self._all.items():
            for slash in re.finditer("/", path):
                folder, name = path[: slash.start()], basename(path[: slash.start()])
                if _NUMBER.search(name) and not _SIDE_BY_SIDE.search(name):
                    series[dirname(folder), _pattern(name)][folder][path[slash.end() :]] = file
        return [folders for folders in series.values() if len(folders) > 1]

    def _mixed_folders(self) -> Iterator[tuple[list[str], OutputVersion]]:
        """A file was written again, and another that was saved along with it the last time was not."""
        successors = _latest_by_series(file for path, file in self._current.items() if path not in self._earlier)
        companions = defaultdict(list)
        for path, file in sorted(self._all.items(), key=lambda item: _order(item[1])):
            # At the top, unrelated files lie together, so only one that is known to be rewritten counts.
            is_part = not _WRITTEN_ONCE.search(basename(path)) if dirname(path) else path in self._earlier
            if self._crashed and is_part and not _is_superseded(file, successors):
                companions[dirname(path)].append(file)
        for path, new, old in self._rewritten():
            files, near = companions[dirname(path)], (new.written_at - old.written_at) / 2
            first = bisect_left(files, old.written_at - near, key=lambda file: file.written_at)
            for other in files[first : first + 1]:
                # Where a save is slow, its own first files are near the last save too.
                is_new = _is_nearer(self._earlier.get(other.path, other), other, old.written_at)
                if other.written_at < old.written_at + near and not is_new:
                    yield [path], other


def _pattern(name: str) -> str:
    return _NUMBER.sub("#", name)


def _top(path: str) -> str:
    return path.partition("/")[0] if "/" in path else ""


def _is_nearer(one: OutputVersion, other: OutputVersion, moment: datetime) -> bool:
    return abs(one.written_at - moment) < abs(other.written_at - moment)


def _order(file: OutputVersion) -> tuple[datetime, int, str]:
    return file.written_at, len(file.path), file.path


def _latest_by_series(files: Iterable[OutputVersion]) -> dict[str, OutputVersion]:
    return {_pattern(file.path): file for file in sorted(files, key=_order)}


def _is_superseded(old: OutputVersion, successors: Files) -> bool:
    new = successors.get(_pattern(old.path))
    if new is None or _order(new) <= _order(old):
        return False
    # Within one numbered folder, numbered files are the shards of one save.
    return dirname(new.path) != dirname(old.path) or not _NUMBER.search(basename(dirname(old.path)))
