"""Defines the binary frames of a command's output, for clients that want exact bytes."""

import struct
from enum import IntEnum

CONTENT_TYPE = "application/vnd.pinfold.frames"

HEADER = struct.Struct(">BQI")
"""A frame's header has its kind, the cursor that resumes after it, and its payload's length."""


class FrameKind(IntEnum):
    """Says what the payload of a frame is."""

    RECORD = 0
    """The payload is JSON: `{"command": ...}`, `{"dropped": bytes}`, `{"error": ...}` or `{}`."""
    STDOUT = 1
    STDERR = 2
