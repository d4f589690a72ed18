import json
from collections.abc import Iterator
from contextlib import suppress

import pyarrow
import pyarrow.parquet

from environments.task_sets.limits import MAX_UNPACKED_MIB, MEBIBYTE
from environments.task_sets.table import Cells, Table, Unreadable, column_key

# Few at a time, because a small file can repeat one large value in every row.
BATCH_ROWS = 64


def read_parquet(content: bytes, notes: list[str]) -> Table:
    return Table(_rows(content, notes), notes=notes)


def _rows(content: bytes, notes: list[str]) -> Iterator[tuple[int, Cells]]:
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MAX_UNPACKED_MIB * MEBIBYTE:
            raise Unreadable(f"The file unpacks to more than the limit of {MAX_UNPACKED_MIB} MiB.")
        labels, columns = _class_labels(file.schema_arrow), _text_columns(file.schema_arrow, notes)
        batches = file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            row |= {name: names.get(row.get(name)) for name, names in labels.items()}
            yield number, {column_key(name): value for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Unreadable(f"The Parquet file is damaged or cut short: {str(error)[:200]}") from None


def _text_columns(schema: pyarrow.Schema, notes: list[str]) -> list[str]:
    binary = [field.name for field in schema if "binary" in str(field.type)]
    if binary:
        notes.append(f"Tasks are text, so these binary columns were left out: {', '.join(binary)}.")
    return [name for name in schema.names if name not in binary and not name.startswith("__index_level_")]


def _class_labels(schema: pyarrow.Schema) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class as its number, and the names apart."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {name: each for name, each in features.items() if isinstance(each, dict) and "names" in each}
        return {name: dict(enumerate(each["names"])) for name, each in classes.items()}
    return {}
