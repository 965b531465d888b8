"""Which files a source means."""

import difflib
import glob
import re
from collections.abc import Collection
from pathlib import Path

from rollmesh.config.data import Source
from rollmesh.errors import UsageError

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
}
_VALIDATION_SPLITS = ("validation", "val", "valid", "dev", "eval", "test")
# What the `datasets` library saves beside the rows.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def format_of(file: Path) -> str | None:
    return _FORMATS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def files_of(name: str, source: Source) -> list[Path]:
    """The files of the set with this name, in the order in which they are read."""
    files: dict[Path, None] = {}
    for path in source.path:
        if not (found := matches(path)):
            raise UsageError(_not_found(path))
        more = [file for one in found for file in (_files_of_split(one, name, source) if one.is_dir() else [one])]
        if repeated := next((file for file in more if file in files), None):
            raise UsageError(
                f"{repeated}: the set {name!r} lists this file twice. List it once or, to repeat its tasks, list a "
                "copy of it under another name."
            )
        files |= dict.fromkeys(more)
    return list(files)


def matches(path: Path) -> list[Path]:
    """The path itself, or what it matches as a glob. A folder that exists is never taken for a pattern."""
    if path.exists():
        return [path]
    root = next(parent for parent in path.parents if parent.exists())
    found = [root / match for match in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)]
    # A pattern that leaves the format open must not catch a README.
    return sorted([match for match in found if format_of(match)] or found, key=_natural_order)


def data_files_in(folder: Path, source: Source) -> list[Path]:
    found = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    files = [file for file in found if file.is_file() and file.name not in _METADATA and file.name[0] not in "_~"]
    known = [file for file in files if format_of(file)]
    return sorted(known or (files if source.format else []), key=_natural_order)


def choose_split(place: str, name: str, source: Source, splits: Collection[str]) -> str:
    """The split that a set takes. A validation set takes training data only when it is told to."""
    wanted = [source.split] if source.split else ["train"] if name == "train" else [name, *_VALIDATION_SPLITS]
    if split := next((split for split in wanted if split in splits), None):
        return split
    found = ", ".join(sorted(splits)) or "none"
    raise UsageError(f"{place}: no split fits the set {name!r}. There is: {found}. Choose with `split`.")


def _files_of_split(folder: Path, name: str, source: Source) -> list[Path]:
    if not (files := data_files_in(folder, source)):
        raise UsageError(f"{folder}: no data files here. Their names end in {', '.join(_FORMATS)}, or that and .gz.")
    # Such a file is a copy of its neighbour's rows in verl's layout.
    files = [file for file in files if re.fullmatch(r"[a-z]+_verl\..+", file.name)] or files
    splits = {file: _split_of(file.relative_to(folder), source) for file in files}
    if any(splits.values()) or source.split:
        if not source.split and (odd := next((file for file in files if not splits[file]), None)):
            raise UsageError(f"{odd}: its name doesn't tell its split. Give the files or a glob, or set `split`.")
        split = choose_split(str(folder), name, source, {split for split in splits.values() if split})
        files = [file for file in files if splits[file] == split]
    _check_no_copies(files)
    return files


def _split_of(relative: Path, source: Source) -> str | None:
    for split in filter(None, (source.split, "train", *_VALIDATION_SPLITS)):
        if re.search(rf"(^|[-_./ ]){re.escape(split)}([-_./ \d]|$)", relative.as_posix(), re.IGNORECASE):
            return split
    return None


def _check_no_copies(files: list[Path]) -> None:
    seen: dict[Path, Path] = {}
    for file in files:
        stem = file.with_name(file.name.removesuffix(".gz")).with_suffix("") if format_of(file) else file
        if (first := seen.setdefault(stem, file)) != file:
            raise UsageError(f"{first} and {file.name} may hold the same tasks. Give the one to read, or a glob.")


def _not_found(path: Path) -> str:
    if re.search(r"[*?\[]", path.name):
        return f"{path}: no file matches this pattern"
    siblings = [sibling.name for sibling in path.parent.glob("*")]
    if close := difflib.get_close_matches(path.name, siblings, 1, 0.7):
        return f"{path}: no such file or folder. Did you mean {close[0]}?"
    hint = "" if path.suffix else " For a Hugging Face dataset, write {hub: NAME}."
    return f"{path}: no such file or folder. Paths are relative to the config file's folder.{hint}"


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
