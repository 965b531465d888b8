"""Hugging Face datasets by name."""

import os
from collections.abc import Iterator
from pathlib import Path

from rollmesh.config.data import Source
from rollmesh.datasets.files import choose_split
from rollmesh.datasets.tasks import RowBlock
from rollmesh.errors import UsageError, describe, needs_extra


def read_hub(name: str, source: Source) -> Iterator[RowBlock]:
    with needs_extra("datasets", f"The dataset {source.hub!r}"):
        from datasets.load import load_dataset

    from rollmesh.datasets.arrow_reader import BATCH_ROWS, arrow_blocks

    try:
        dataset = load_dataset(source.hub, source.subset, split=source.split, revision=source.revision)
    except Exception as error:  # The library's errors have no common base.
        raise UsageError(f"{source.hub}: this dataset can't be loaded ({describe(error)})") from None
    if not source.split:
        dataset = dataset[choose_split(str(source), name, source, list(dataset))]
    tables = dataset.with_format("arrow").iter(BATCH_ROWS)
    yield from arrow_blocks(str(source), (batch for table in tables for batch in table.to_batches()))


def cache_folders(dataset: str) -> list[Path]:
    """Where the library keeps a dataset's downloads and its prepared rows."""
    downloads = hub_cache() / f"datasets--{dataset.replace('/', '--')}"
    return [downloads, _folder("HF_DATASETS_CACHE", _home() / "datasets")]


def hub_cache() -> Path:
    """Where Hugging Face's libraries keep what they download, of datasets and of models."""
    return _folder("HF_HUB_CACHE", _folder("HUGGINGFACE_HUB_CACHE", _home() / "hub")).absolute()


def _home() -> Path:
    return _folder("HF_HOME", _folder("XDG_CACHE_HOME", Path("~/.cache")) / "huggingface")


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()
