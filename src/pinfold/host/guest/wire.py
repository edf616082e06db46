"""This module encodes the frames between host and guest. It must agree with guest/wire.h."""

import base64
import os
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum, IntFlag
from typing import NamedTuple

from pinfold.model.machine.execution import (
    EtcFiles,
    ExitCause,
    FileEntry,
    Program,
    SignalTarget,
    UserQuota,
)

VERSION = 2
OLDEST_VERSION = 1
"""The oldest guest that we speak to, since running guests outlive an upgrade of the server."""
MAX_REQUEST_BYTES = 4 << 20
MAX_EVENT_BYTES = 256 << 10
OUTPUT_WINDOW = 1 << 20
INPUT_WINDOW = 512 << 10
MAX_CHANNELS = 1024
MAX_LINGERING = 256
_READ_BYTES = 8 << 10

HEADER = struct.Struct("<IIQQ")
SPAWN_REQUEST = struct.Struct("<IIIHHQQQII")
SIGNAL_REQUEST = struct.Struct("<II")
RESIZE_REQUEST = struct.Struct("<HH")
CHANNEL_ID = struct.Struct("<Q")
INPUT_STATE = struct.Struct("<QQQ")
FAILURE = struct.Struct("<II")
EXIT_STATUS = struct.Struct("<IHHQ")
ENTRY = struct.Struct("<IIIIIIQq")
END_OF_UPLOAD = bytes(ENTRY.size)
CHANGE = struct.Struct("<B?HH")

SIGNAL_SCOPES: tuple[SignalTarget, ...] = ("process", "group", "all", "others")
EXIT_CAUSES: tuple[ExitCause | None, ...] = (None, "timeout", "out_of_memory", "process_limit")


class Kind(IntEnum):
    """A frame is a request from the host, a notice from the guest, or a channel's event."""

    BIND = 1
    SPAWN = 2
    DIAL = 3
    ATTACH = 4
    ACK = 5
    INPUT = 6
    END_INPUT = 7
    SIGNAL = 8
    RESIZE = 9
    RELEASE = 10
    TERMINATE = 11
    PREPARE = 12
    PARK = 13

    HELLO = 64
    INPUT_STATE = 66
    CULLED = 67
    TERMINATED = 68
    PREPARED = 69

    STARTED = 80
    FAILED = 81
    STDOUT = 82
    STDERR = 83
    EXITED = 84
    ENDED = 85


class SpawnFlag(IntFlag):
    """These are the options with which a process is started."""

    DURABLE = 1
    STDIN = 2
    PTY = 4
    APPLET = 8
    CONFINED = 16
    SERVICE = 32


class ExitFlag(IntEnum):
    """These flags say whether an exited process was the last, or left daemons that may print."""

    LAST = 1
    LINGERS = 2


class Stage(IntEnum):
    """A stage is the step at which a process or a connection failed to start."""

    RESOURCES = 0
    USER = 1
    DIRECTORY = 2
    EXEC = 3
    CONNECT = 4


class ProtocolError(Exception):
    """The guest sent something that breaks the protocol."""


Payload = bytes | bytearray | memoryview


class Frame(NamedTuple):
    """A frame is one message between host and guest."""

    kind: int
    channel: int = 0
    offset: int = 0
    payload: Payload = b""

    def header(self) -> bytes:
        return HEADER.pack(self.kind, len(self.payload), self.channel, self.offset)

    def encode(self) -> bytes:
        return self.header() + self.payload


class FrameDecoder:
    """Cuts a byte stream into frames, holding at most one partial frame.

    The stream is read into `space()`. A payload that has not come whole gets a buffer of its own,
    so a large one is read straight into its place.
    """

    def __init__(self) -> None:
        self._buffer = self._usual_buffer = bytearray(_READ_BYTES)
        self._filled = 0
        self._begun: Frame | None = None
        """The frame whose payload is being read, which is then the buffer."""

    def space(self) -> memoryview:
        return memoryview(self._buffer)[self._filled :]

    def advance(self, count: int) -> Iterator[Frame]:
        """Yield the frames that `count` new bytes complete. Take them all before reading more."""
        self._filled += count
        if frame := self._begun:
            if self._filled == len(self._buffer):
                self._begun, self._buffer, self._filled = None, self._usual_buffer, 0
                yield frame
            return
        rest = memoryview(self._buffer)[: self._filled]
        while len(rest) >= HEADER.size:
            kind, length, channel, offset = HEADER.unpack_from(rest)
            if length > MAX_EVENT_BYTES:
                raise ProtocolError(f"a frame of {length} bytes")
            rest = rest[HEADER.size :]
            if len(rest) < length:
                self._buffer = bytearray(length)
                self._begun = Frame(kind, channel, offset, self._buffer)
                break
            yield Frame(kind, channel, offset, bytes(rest[:length]))
            rest = rest[length:]
        self._buffer[: len(rest)] = bytes(rest)
        self._filled = len(rest)


def unpack(layout: struct.Struct, payload: Payload) -> tuple[int, ...]:
    if len(payload) != layout.size:
        raise ProtocolError(f"{len(payload)} bytes where {layout.size} belong")
    return layout.unpack(payload)


def spawn_request(program: Program, flags: SpawnFlag) -> bytes:
    if program.stdin:
        flags |= SpawnFlag.STDIN
    if program.terminal:
        flags |= SpawnFlag.PTY
    if program.identity.confined:
        flags |= SpawnFlag.CONFINED
    if program.is_service:
        flags |= SpawnFlag.SERVICE
    counts = len(program.argv), len(program.env)
    size, quota = program.terminal or (0, 0), _quota(program.identity.quota)
    fixed = SPAWN_REQUEST.pack(flags, *counts, *size, program.timeout_ms or 0, *quota)
    env = (f"{name}={value}" for name, value in program.env.items())
    texts = strings([program.identity.user, program.cwd, *program.argv, *env])
    # This comes last, where a guest of version 1 does not look.
    uid = program.identity.quota.uid if program.identity.quota else 0
    return fixed + texts + struct.pack("<I", uid)


def upload_entry(entry: FileEntry) -> bytes:
    name, target = os.fsencode(entry.name), os.fsencode(entry.target)
    fields = entry.mode, 0, 0, len(name), len(target), entry.keep_mode, entry.size, entry.mtime_ns
    return ENTRY.pack(*fields) + name + target


def _quota(quota: UserQuota | None) -> tuple[int, int, int, int]:
    if quota is None:
        return 0, 0, 0, 0
    limits = quota.limits
    return quota.number, limits.memory_mib << 20, round(limits.vcpus * 100_000), limits.processes


def preparation(user: str, cwd: str, etc: EtcFiles) -> bytes:
    """Encode a PREPARE request, in the steps of guest/prepare.h."""
    encoded = {path: base64.b64encode(data).decode() for path, data in etc.binaries.items()}
    steps = {
        "bundle": dict.fromkeys((etc.bundle, *etc.other_bundles), etc.bundle),
        "file": etc.files,
        "default": etc.defaults,
        "sudoers": etc.sudoers,
        "program": etc.programs,
        "base64": encoded,
        "link": etc.links,
        "surplus": {pattern: str(first) for pattern, first in etc.surplus.items()},
        "keystore": dict.fromkeys(etc.keystores, ""),
        "nss": {"": etc.nss_module} if etc.nss_module else {},
        "jvms": {"": ""} if etc.watches_jvms else {},
    }
    words = [word for verb in steps for pair in steps[verb].items() for word in (verb, *pair)]
    return strings([user, cwd, etc.cas, *words])


def strings(texts: Iterable[str]) -> bytes:
    parts = [*texts, ""]
    encoded = os.fsencode("\0".join(parts))
    # A NUL inside a string would shift every later field, the user's into the environment's.
    if encoded.count(0) != len(parts) - 1:
        raise ValueError("a string for the guest holds a NUL")
    return encoded
