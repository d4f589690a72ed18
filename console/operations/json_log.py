"""One JSON object for each record. Every process loads this, so it imports little."""

import json
import logging
import re
from datetime import UTC, datetime

_RUN = re.compile(r"\b[Rr]un ([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": message,
            # Only these of a record's extras: libraries attach whole requests, keys and all.
            **getattr(record, "fields", {}),
        }
        if named := _RUN.search(message):
            line["run"] = named[1]
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
