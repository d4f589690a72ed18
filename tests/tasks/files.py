import io
import json

import pyarrow
import pyarrow.parquet

from environments.task_sets.importing import import_tasks
from environments.task_sets.options import Options
from environments.task_sets.readers.archives import Source
from tests.support.untidy import delimited


def read(content, **options):
    """`content` is one file, or several by name."""
    files = content if isinstance(content, dict) else {"tasks": content}
    sources = [Source(name, each.encode() if isinstance(each, str) else each) for name, each in files.items()]
    return import_tasks(sources, Options(**options))


def tasks_in(content, **options):
    imported = read(content, **options)
    assert imported.report.error is None
    return [json.loads(line) for line in imported.content.splitlines()]


def pairs_in(content, **options):
    return [(task["prompt"], task["answer"]) for task in tasks_in(content, **options)]


def sums(numbers):
    return [(f"What is {number} + {number}?", str(2 * number)) for number in numbers]


def as_csv(pairs):
    return delimited([("question", "answer"), *pairs])


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(records, metadata=None):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records).replace_schema_metadata(metadata), file)
    return file.getvalue()


def uploaded(client, content, name="tasks.csv"):
    """The `files` of an import."""
    content = content.encode() if isinstance(content, str) else content
    response = client.post(f"/api/v1/uploads/?name={name}", content, content_type="application/octet-stream")
    return [{"upload": response.json()["id"]}]
