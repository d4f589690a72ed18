import json
from collections.abc import Iterator
from contextlib import suppress

import pyarrow
import pyarrow.parquet

from environments.task_sets.table import (
    MAX_CELLS,
    MAX_ROWS,
    MAX_UNPACKED_MIB,
    MEBIBYTE,
    Cells,
    Table,
    Unreadable,
    column_key,
)

BATCH_ROWS = 256


def read_parquet(content: bytes, notes: list[str]) -> Table:
    return Table(_rows(content), notes=notes)


def _rows(content: bytes) -> Iterator[tuple[int, Cells]]:
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        labels = _class_labels(file.schema_arrow)
        batches = _batches(file, [name for name in file.schema_arrow.names if not name.startswith("__index_level_")])
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            row |= {name: names.get(row.get(name)) for name, names in labels.items()}
            yield number, {column_key(name): value for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Unreadable(f"The Parquet file is damaged or cut short: {str(error)[:200]}") from None


def _batches(file: pyarrow.parquet.ParquetFile, columns: list[str]) -> Iterator[pyarrow.RecordBatch]:
    """A small file can repeat one large value in every row, so what it declares is not all that it unpacks to."""
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    if file.metadata.num_rows > MAX_ROWS or values > MAX_CELLS:
        raise Unreadable(f"The file has more than {MAX_ROWS:,} rows or {MAX_CELLS:,} values.")
    left = MAX_UNPACKED_MIB * MEBIBYTE
    too_large = Unreadable(f"The file unpacks to more than the limit of {MAX_UNPACKED_MIB} MiB.")
    if (largest := max((group.total_byte_size for group in groups), default=0)) > left:
        raise too_large
    for batch in file.iter_batches(min(left // max(largest, 1), BATCH_ROWS), columns=columns, use_threads=False):
        if (left := left - batch.nbytes) < 0:
            raise too_large
        yield batch


def _class_labels(schema: pyarrow.Schema) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class as its number, and the names apart."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {name: each for name, each in features.items() if isinstance(each, dict) and "names" in each}
        return {name: dict(enumerate(each["names"])) for name, each in classes.items()}
    return {}
