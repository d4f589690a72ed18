import io
import json
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from environments.task_sets.table import (
    MAX_BULK_MIB,
    MAX_CELLS,
    MAX_FILES_MIB,
    MAX_ROWS,
    MAX_UNPACKED_MIB,
    MEBIBYTE,
    Cells,
    Embedded,
    Table,
    Unreadable,
    column_key,
)

BATCH_ROWS = 256


class _Spool:
    """Keeps embedded files on disk, for as long as a cell names one."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def take(self, value: Any) -> Any:
        if isinstance(value, bytes) and value:
            self._file.seek(offset := self.size)
            self.size += self._file.write(value)
            return Embedded(len(value), partial(self._read, offset, len(value)))
        if isinstance(value, dict):
            return {name: self.take(item) for name, item in value.items()}
        return list(map(self.take, value)) if isinstance(value, list) else value

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)


def read_parquet(source: IO[bytes], notes: list[str]) -> Table:
    spool = _Spool()
    return Table(_rows(source, spool), notes=notes, embedded=lambda: spool.size)


def _rows(source: IO[bytes], spool: _Spool) -> Iterator[tuple[int, Cells]]:
    try:
        size, file = source.seek(0, io.SEEK_END), pyarrow.parquet.ParquetFile(source)
        binary = [field.name for field in file.schema_arrow if "binary" in str(field.type)]
        if size > MAX_FILES_MIB * MEBIBYTE and not binary:
            raise Unreadable(f"A table without images or audio has at most {MAX_FILES_MIB} MiB.")
        labels = _class_labels(file.schema_arrow)
        columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        # Images and audio hardly compress, but several rows may share one.
        batches = _batches(file, columns, MAX_BULK_MIB * MEBIBYTE if binary else 0, spool)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            row |= {name: names.get(row.get(name)) for name, names in labels.items()}
            row |= {name: spool.take(row[name]) for name in binary}
            yield number, {column_key(name): value for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Unreadable(f"The Parquet file is damaged or cut short: {str(error)[:200]}") from None


def _batches(
    file: pyarrow.parquet.ParquetFile, columns: list[str], embedded: int, spool: _Spool
) -> Iterator[pyarrow.RecordBatch]:
    """A small file can repeat one large value in every row, so what it declares is not all that it unpacks to.

    `embedded` is the room for files, which stay in memory only for one batch.
    """
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    if file.metadata.num_rows > MAX_ROWS or values > MAX_CELLS:
        raise Unreadable(f"The file has more than {MAX_ROWS:,} rows or {MAX_CELLS:,} values.")
    room, unpacked = MAX_UNPACKED_MIB * MEBIBYTE, 0
    files = f", and {MAX_BULK_MIB:,} MiB of images and audio" * bool(embedded)
    too_large = Unreadable(f"The file unpacks to more than the limit of {MAX_UNPACKED_MIB} MiB{files}.")
    if (largest := max((group.total_byte_size for group in groups), default=0)) > room + embedded:
        raise too_large
    for batch in file.iter_batches(min(room // max(largest, 1), BATCH_ROWS) or 1, columns=columns, use_threads=False):
        # This batch's own files are not in the spool yet.
        if unpacked + (0 if embedded else batch.nbytes) - spool.size > room or spool.size > embedded:
            raise too_large
        unpacked += batch.nbytes
        yield batch


def _class_labels(schema: pyarrow.Schema) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class as its number, and the names apart."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {name: each for name, each in features.items() if isinstance(each, dict) and "names" in each}
        return {name: dict(enumerate(each["names"])) for name, each in classes.items()}
    return {}
