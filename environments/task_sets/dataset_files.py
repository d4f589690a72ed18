"""Chooses the data files of a dataset on the hub, from its card or else from their names."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

from environments.episodes import Split
from environments.task_sets.names import split_named
from environments.task_sets.table import Unreadable

# What the dataset calls each file's split, by its path.
Files = dict[str, str]
# Splits that by custom hold nothing to score.
_UNSCORED = re.compile(r"unsupervised|unlabell?ed|corpus|few_?shot|prompts?", re.IGNORECASE)
_SHARD = re.compile(r"-\d{5}\b.*|[-_.]?(?<!\d)\d{0,3}\.[a-z]+(?:\.gz)?$", re.IGNORECASE)
_DATA = re.compile(r"(?!\.).*\.(?:csv|tsv|jsonl|ndjson|json|parquet|xlsx)(?:\.gz)?", re.IGNORECASE)
NOT_DATA = re.compile(r"(?:.*/)?(?:dataset_infos?|dataset_dict|config|state)\.json")


def chosen_files(paths: list[str], card: Any, config: str | None, test_split: str | None) -> dict[str, Split | None]:
    """`card` is the `configs` of the dataset's card. `config` names one of those, a folder or a file."""
    data = sorted(path for path in paths if _DATA.fullmatch(path) and not NOT_DATA.fullmatch(path))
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
    return _with_splits(configs[name], test_split)


def _with_splits(files: Files, test_split: str | None) -> dict[str, Split | None]:
    splits = {name: split_named(name) for name in files.values()}
    if test_split and test_split not in splits:
        raise Unreadable(f"The dataset has no split {test_split}. Choose one of: {', '.join(splits)}.", "test_split")
    if not (test_split or any(splits.values())):
        return dict.fromkeys(files)
    test_split = test_split or _test_split(splits)
    kept: dict[str, Split] = {name: split for name, split in splits.items() if split and split is not Split.HELD_OUT}
    if test_split:
        kept[test_split] = Split.HELD_OUT
    return {path: kept[name] for path, name in files.items() if name in kept}


def _test_split(splits: dict[str, Split | None]) -> str | None:
    """One score over test and test_hard would be neither's, so only the user can say which of several is meant."""
    scored = (None, Split.HELD_OUT) if Split.HELD_OUT in splits.values() else (None, Split.VALIDATION)
    names = [name for name, split in splits.items() if split in scored and not _UNSCORED.fullmatch(name)]
    if len(names) > 1 or (names and not splits[names[0]]):
        raise Unreadable(f"Say which of the dataset's splits to hold out: {', '.join(splits)}.", "test_split")
    return names[0] if names and splits[names[0]] is Split.HELD_OUT else None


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
        return {path: _split_in(path.removeprefix(folder)) for path in data if path.startswith(folder)}
    files: Files = {}
    for item in _as_list(entry["data_files"]):
        split, patterns = (item.get("split"), item.get("path")) if isinstance(item, dict) else ("train", item)
        for pattern in _as_list(patterns):
            glob = folder + str(pattern).removeprefix("./").replace("**/", "*")
            files |= {path: str(split) for path in data if fnmatchcase(path, glob)}
    return files


def _by_folder(data: list[str]) -> dict[str, Files]:
    """Files whose names give no split may be alternatives, so each of those is a choice of its own."""
    configs: dict[str, Files] = defaultdict(dict)
    for path in data:
        folders = [folder for folder in path.split("/")[:-1] if not split_named(folder)]
        split = _split_in(path)
        is_shard = split_named(split) or re.search(r"\d{4}", path.rpartition("/")[2])
        configs[("/".join(folders) or "default") if is_shard else path][path] = split
    return dict(configs)


def _split_in(path: str) -> str:
    """The folder that names a split, or else the file's name without its shard's number."""
    parts = _SHARD.sub("", path).split("/")
    return next((part for part in parts if split_named(part)), parts[-1])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
