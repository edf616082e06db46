"""The binary form of a command's output, for clients that want exact bytes."""

import struct
from enum import IntEnum

CONTENT_TYPE = "application/vnd.pinfold.frames"

HEADER = struct.Struct(">BQI")
"""The kind, the cursor that resumes after this frame, and the length of the payload."""


class FrameKind(IntEnum):
    """Says what the payload of a frame is."""

    RECORD = 0
    """One JSON object: `{"command": ...}`, `{"dropped": bytes}`, `{"error": ...}` or `{}`."""
    STDOUT = 1
    STDERR = 2
