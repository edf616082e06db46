"""The server's log has a JSON object on each line, in files of bounded size."""

import json
import logging
import logging.handlers
import sys
import time
from pathlib import Path

from pinfold.control.events.tracing import current_trace
from pinfold.model.units import KIB, MIB

FILE_BYTES = 16 * MIB
OLDER_FILES = 3
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_MAX_FIELD_CHARACTERS = 16 * KIB
_MAX_LINE_BYTES = 2 * 12 * _MAX_FIELD_CHARACTERS + 4 * KIB
"""A line has two long fields, and JSON may take twelve bytes for a character."""


class JsonLines(logging.Formatter):
    """Formats a record as ASCII JSON, so no sandbox can forge a line or send terminal escapes."""

    def format(self, record: logging.LogRecord) -> str:
        return _ENCODER.encode(self.fields(record))

    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        fields = {
            "time": f"{second}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _shortened(record.getMessage()),
        }
        if trace := current_trace():
            fields |= {"requestId": trace.request_id, "route": trace.route}
        if record.exc_info:
            fields["exception"] = _shortened(self.formatException(record.exc_info))
        return fields


class LogFiles(logging.handlers.RotatingFileHandler):
    """Writes the log to a few files in rotation."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=FILE_BYTES, backupCount=OLDER_FILES)

    def shouldRollover(self, record: logging.LogRecord) -> bool:  # noqa: N802
        """Leave room for the longest line. The base class would format each line twice."""
        if self.stream is None or not self.stream.seekable():  # It may be a link to a pipe.
            return False
        return self.stream.tell() > FILE_BYTES - _MAX_LINE_BYTES

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """Drop the line silently if the disk is full, since a complaint would need that disk."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def _shortened(text: str) -> str:
    """Cut out the middle of long text, since a traceback's two ends say the most."""
    half = _MAX_FIELD_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}"
