"""Chooses the data files of a dataset on the hub, from its card or else from their names."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

from environments.episodes import Split
from environments.task_sets.names import split_named
from environments.task_sets.table import Unreadable

# Each file's split, by its path.
Files = dict[str, Split | None]
_DATA = re.compile(r"(?!\.).*\.(?:csv|tsv|jsonl|ndjson|json|parquet|xlsx)(?:\.gz)?", re.IGNORECASE)
_NOT_DATA = re.compile(r"(?:.*/)?(?:dataset_infos?|dataset_dict|config|state)\.json")


def chosen_files(paths: list[str], card: Any, config: str | None) -> Files:
    """`card` is the `configs` of the dataset's card. `config` names one of those, a folder or a file."""
    data = sorted(path for path in paths if _DATA.fullmatch(path) and not _NOT_DATA.fullmatch(path))
    if not data and any(path.endswith(".py") for path in paths):
        advice = "If the hub has converted it, use the revision refs/convert/parquet."
        raise Unreadable(f"The dataset is a script, and Heldout runs none. {advice}")
    if not data:
        raise Unreadable("The dataset has no CSV, TSV, JSON, Parquet or .xlsx file.")
    if config in data:
        return {config: None}
    declared, default = _declared(card, data)
    configs = declared or _by_folder(data)
    name = config or default or (next(iter(configs)) if len(configs) == 1 else None)
    if name not in configs:
        cause = f"has no configuration {config}" if config else "has several configurations"
        names = ", ".join(list(configs)[:60]) + ", …" * (len(configs) > 60)
        raise Unreadable(f"The dataset {cause}. Choose one of: {names}.", "config")
    return configs[name]


def _declared(card: Any, data: list[str]) -> tuple[dict[str, Files], str | None]:
    configs, default = {}, None
    for entry in _as_list(card):
        if isinstance(entry, dict) and (files := _config_files(entry, data)):
            name = str(entry.get("config_name", "default"))
            configs[name] = files
            default = name if entry.get("default") or (name == "default" and not default) else default
    return configs, default


def _config_files(entry: dict[str, Any], data: list[str]) -> Files:
    folder = f"{str(entry['data_dir']).strip('/')}/" if entry.get("data_dir") else ""
    if not entry.get("data_files"):
        return _named_or_all({path: split_named(path) for path in data if path.startswith(folder)})
    files: Files = {}
    for item in _as_list(entry["data_files"]):
        split, patterns = (item.get("split"), item.get("path")) if isinstance(item, dict) else ("train", item)
        for pattern in _as_list(patterns):
            glob = folder + str(pattern).removeprefix("./").replace("**/", "*")
            files |= {path: split_named(str(split)) for path in data if fnmatchcase(path, glob)}
    return _named_or_all(files)


def _by_folder(data: list[str]) -> dict[str, Files]:
    """Files whose names give no split may be alternatives, so each of those is a choice of its own."""
    configs: dict[str, Files] = defaultdict(dict)
    for path in data:
        folders = [folder for folder in path.split("/")[:-1] if not split_named(folder)]
        split = split_named(path)
        is_shard = split or re.search(r"\d{4}", path.rpartition("/")[2])
        configs[("/".join(folders) or "default") if is_shard else path][path] = split
    return dict(configs)


def _named_or_all(files: Files) -> Files:
    """Beside train and test, a split such as `unsupervised` holds no tasks for either."""
    return {path: split for path, split in files.items() if split} or files


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
