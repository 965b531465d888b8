"""Parquet, Arrow files and Arrow tables. Rows stay in Arrow's form until one is asked for."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmesh import limits
from rollmesh.datasets.tasks import RowBlock, Task, too_large
from rollmesh.datasets.text import check_is_content
from rollmesh.errors import UsageError

BATCH_ROWS = 2048
_BLOCK_BYTES = 1 << 19


def read_arrow(file: Path, kind: str) -> Iterator[RowBlock]:
    try:
        with file.open("rb") as content:
            head = content.peek(64)
            check_is_content(file, head)
            if kind == "parquet":
                batches = pq.ParquetFile(content).iter_batches(BATCH_ROWS, use_threads=False)
            elif head.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(content)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(content)
            yield from arrow_blocks(str(file), batches)
    except (pa.ArrowException, OSError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UsageError(f"{file}: can't be read as {kind.title()} ({cause})") from None


def arrow_blocks(place: str, batches: Iterable[Any]) -> Iterator[RowBlock]:
    row = 1
    for batch in batches:
        if len(set(batch.schema.names)) < batch.num_columns:
            raise UsageError(f"{place}: two columns have the same name. Give each its own.")
        batch.validate(full=True)
        schema = pa.schema(map(_plain_field, batch.schema))
        plain = batch if schema.equals(batch.schema) else batch.cast(schema)
        yield from _blocks(place, row, plain.replace_schema_metadata())
        row += batch.num_rows


def _blocks(place: str, row: int, batch: Any) -> Iterator[RowBlock]:
    if batch.nbytes > _BLOCK_BYTES and batch.num_rows > 1:
        half = batch.num_rows // 2
        yield from _blocks(place, row, batch.slice(0, half))
        yield from _blocks(place, row + half, batch.slice(half))
    elif batch.num_rows:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        block = RowBlock(sink.getvalue().to_pybytes(), batch.num_rows, _decode)
        if batch.nbytes > _BLOCK_BYTES:
            [task] = _decode(block.data, slice(None))
            if limits.counted_bytes(task) > limits.TASK_BYTES:
                raise too_large(f"{place} row {row}")
        yield block


def _plain_field(field: Any) -> Any:
    return field.with_type(_plain_type(field.type))


def _plain_type(kind: Any) -> Any:
    """The type with text in place of times and decimals, which JSON lacks and Python would round."""
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return pa.string()
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct(map(_plain_field, kind))
    if pa.types.is_map(kind):
        return pa.map_(_plain_field(kind.key_field), _plain_field(kind.item_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(_plain_field(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain_field(kind.value_field))
    return kind


def _decode(data: bytes, rows: slice) -> list[Task]:
    batch = pa.ipc.open_stream(data).read_next_batch()[rows]
    return [_json_value(row) for row in batch.to_pylist(maps_as_pydicts="lossy")]


def _json_value(value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None if math.isnan(value) else json.dumps(value)
        case dict():
            return {str(key): _json_value(inner) for key, inner in value.items()}
        case list():
            return [_json_value(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
    return str(value)
