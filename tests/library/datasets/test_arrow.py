import datetime
import decimal
import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmesh import limits
from rollmesh.config import dump_config
from rollmesh.datasets import hide, local_paths, open_splits
from rollmesh.errors import UsageError
from tests.library.datasets.sources import config_of, read, read_saved, write

VERL_ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "What is 2 + 2?"}],
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"index": 2**60 + 1, "answer": "4"},
}


def test_a_verl_row_keeps_its_shape_and_its_answers_can_be_hidden(tmp_path):
    pq.write_table(pa.Table.from_pylist([VERL_ROW]), tmp_path / "rows.parquet")
    config = config_of(tmp_path, train="rows.parquet", hidden=["reward_model.ground_truth", "extra_info.answer"])
    task = open_splits(config)["train"][0]
    assert task == VERL_ROW
    assert '"4"' not in json.dumps(hide(task, config.data.hidden))


def test_every_column_type_becomes_strict_json(tmp_path):
    columns = {
        "count": (pa.array([None], pa.int64()), None),
        "missing": (pa.array([float("nan")]), None),
        "bound": (pa.array([float("-inf")]), "-Infinity"),
        "day": (pa.array([datetime.date(2024, 1, 2)]), "2024-01-02"),
        "times": (pa.array([[1]], pa.list_(pa.timestamp("ns"))), ["1970-01-01 00:00:00.000000001"]),
        "price": (pa.array([{"net": decimal.Decimal("1.10")}]), {"net": "1.10"}),
        "blob": (pa.array([b"\xff\x00"]), "/wA="),
        "kind": (pa.array(["easy"]).dictionary_encode(), "easy"),
        "by_id": (pa.array([[(1, "a")]], pa.map_(pa.int32(), pa.string())), {"1": "a"}),
        "vector": (pa.array([[0.5, 1.0]], pa.list_(pa.float32(), 2)), [0.5, 1.0]),
    }
    pq.write_table(pa.table({name: column for name, (column, _) in columns.items()}), tmp_path / "rows.parquet")
    [task] = read(tmp_path, "rows.parquet")
    assert json.loads(json.dumps(task, allow_nan=False)) == {name: value for name, (_, value) in columns.items()}


@pytest.mark.parametrize("writer", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_rows_keep_their_order_across_batches(tmp_path, writer):
    rows = [{"n": n, "text": "x" * (400_000 if n % 1000 == 7 else 1)} for n in range(2500)]
    table = pa.Table.from_pylist(rows)
    name = "rows.parquet" if writer is pq.ParquetWriter else "rows.arrow"
    with writer(tmp_path / name, table.schema) as file:
        file.write_table(table, 2200)
    assert read(tmp_path, name) == rows


def test_a_row_over_the_limit_is_named(tmp_path):
    pq.write_table(pa.table({"text": ["a", "b", "x" * limits.TASK_BYTES, "c"]}), tmp_path / "rows.parquet")
    with pytest.raises(UsageError, match=r"rows\.parquet row 3: a task may be at most"):
        read(tmp_path, "rows.parquet")


def test_a_damaged_file_is_refused_before_any_row_is_needed(tmp_path):
    pq.write_table(pa.table({"n": list(range(1000))}), tmp_path / "rows.parquet")
    whole = (tmp_path / "rows.parquet").read_bytes()
    for content in (b"", whole[:-20], whole[:4] + b"\xff" * 100 + whole[104:]):
        with pytest.raises(UsageError, match=r"rows\.parquet: can't be read as Parquet"):
            read_saved(tmp_path, "rows.parquet", content)


def test_a_dataset_is_loaded_by_name_with_the_real_library(tmp_path):
    """The library takes a folder of that name for the hub's repository."""
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n"
    card += "".join(f"  - {{split: {split}, path: {split}.jsonl}}\n" for split in ("train", "test")) + "---\n"
    write(tmp_path / "acme/sums", {"README.md": card, "train.jsonl": '{"n": 1}\n{"n": 2}\n', "test.jsonl": '{"n": 3}'})
    source = {"hub": "acme/sums", "subset": "main"}
    val = {"held_out": source, "some": source | {"split": "train[1:]"}}
    (tmp_path / "rollmesh.yaml").write_text(dump_config(config_of(tmp_path, train=source, val=val)))
    program = """
import json, pathlib
from rollmesh.config import load_config
from rollmesh.datasets import open_splits
from rollmesh.errors import UsageError
print(json.dumps({name: list(tasks) for name, tasks in open_splits(load_config(pathlib.Path())).items()}))
try:
    open_splits(load_config(pathlib.Path(), ["data.train.subset=other"]))
except UsageError as error:
    print(error)
"""
    environment = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    splits, refusal = done.stdout.splitlines()
    assert json.loads(splits) == {"train": [{"n": 1}, {"n": 2}], "held_out": [{"n": 3}], "some": [{"n": 2}]}
    assert refusal.startswith("acme/sums: this dataset can't be loaded") and "'main'" in refusal


def test_a_dataset_by_name_asks_for_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets.load", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[datasets\]'"):
        open_splits(config_of(tmp_path, train={"hub": "acme/sums"}))


def test_a_named_dataset_s_caches_are_masked_and_the_models_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HF_DATASETS_CACHE", raising=False)
    write(tmp_path, {"hub/datasets--acme--sums/x": "", "hub/models--acme--small/x": "", "datasets/x": ""})
    masked = local_paths(config_of(tmp_path, train={"hub": "acme/sums"}))
    assert masked == [tmp_path / "hub/datasets--acme--sums", tmp_path / "datasets"]
