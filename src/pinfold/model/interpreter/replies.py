"""Reads what a kernel's command prints.

The code that ran can make it print anything, so each line is checked, and the limits that the
keeper was asked to keep are enforced again here.
"""

import base64
import binascii
import contextlib
import json
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pinfold.model.interpreter.calls import Limits
from pinfold.model.interpreter.records import (
    Cell,
    CodeError,
    CodeResult,
    Execution,
    KernelError,
    KernelInfo,
    LossCode,
    StateLoss,
    Status,
    Table,
)

T = TypeVar("T")

_TABLE = "application/vnd.pinfold.table+json"
_MAX_TEXT = 26_000
_MAX_KERNELS = 1000
_GAP = 100  # This is room for the words that say how much was omitted.
_ESCAPED = 12  # JSON may spend this many bytes on a character.
_NO_OUTPUT = Limits(head=0, tail=0, results=0, result_bytes=2**20)


class Reply:
    """A reply gathers one command's output. Whatever does not fit raises `KernelError`."""

    def __init__(self, limits: Limits = _NO_OUTPUT) -> None:
        self.is_absent = False
        """Whether there is no kernel, in which case nothing ran."""
        self.kernel_id: str | None = None
        self.kernels: list[KernelInfo] = []
        self._limits = limits
        self._longest_line = max(limits.result_bytes, _ESCAPED * limits.tail) + 2**20
        self._line, self._complaint = bytearray(), b""
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}
        self._room = dict.fromkeys(self._streams, limits.head + limits.tail + _GAP)
        self._results: list[CodeResult] = []
        self._displays: dict[str, int] = {}
        self._result_bytes = 0
        self._has_spare_value = False
        self._error: CodeError | None = None
        self._lost: StateLoss | None = None
        self._execution: Execution | None = None
        self._is_done = False

    def feed(self, data: bytes) -> Iterator[tuple[str, str | CodeResult]]:
        """Take more of stdout, and yield each "stdout", "stderr" and "result" that it completes."""
        *whole, rest = data.split(b"\n")
        for piece in whole:
            line, self._line = self._line + piece, bytearray()
            try:
                event = self._take(json.loads(line), len(line))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise _garbled() from None
            if event:
                yield event
        self._line += rest
        if len(self._line) > self._longest_line:
            raise _garbled()

    def complain(self, data: bytes) -> None:
        """Take more of stderr, whose end may explain a reply that never finishes."""
        self._complaint = (self._complaint + data)[-500:]

    def require_whole(self) -> None:
        if not self._is_done:
            cause = self._complaint.decode(errors="replace").strip()
            raise KernelError(
                "The command that talks to the kernel ended without an answer. Try again, or "
                "restart the kernel." + (f" Its stderr ends: {cause!r}" if cause else "")
            )

    def execution(self) -> Execution:
        self.require_whole()
        if not self._execution:
            raise KernelError("The kernel ended as soon as it had started. Try again.")
        return self._execution

    def _take(self, event: dict[str, Any], size: int) -> tuple[str, str | CodeResult] | None:
        match kind := event["type"]:
            case "stdout" | "stderr":
                text = _text(event["text"], self._room[kind])
                self._room[kind] -= len(text)
                self._streams[kind] += text.encode()
                return kind, text
            case "result":
                return kind, self._add_result(event, size)
            case "value":
                _require(not self._has_spare_value)
                self._has_spare_value = True
                self._results.append(_result({"text/plain": _text(event["text"])}, is_main=True))
                return "result", self._results[-1]
            case "error":
                keys = ("name", "value", "traceback")
                self._error = CodeError(**{key: _text(event[key]) for key in keys})
            case "lost":
                _require(event["code"] in get_args(LossCode))
                self._lost = StateLoss(code=event["code"], message=_sentence(event["message"]))
            case "kernel":
                _require(len(self.kernels) < _MAX_KERNELS)
                texts = {key: _text(event[key]) for key in ("name", "python", "cwd")}
                self.kernels.append(KernelInfo(**texts, busy=_typed(event["busy"], bool)))
            case "failed":
                code = "no_ipykernel" if event["code"] == "no_ipykernel" else None
                raise KernelError(_sentence(event["message"]), code=code)
            case "end":
                self._end(event)
            case _:
                _require(kind in ("absent", "done"))
                self.is_absent, self._is_done = kind == "absent", True
        return None

    def _add_result(self, event: dict[str, Any], size: int) -> CodeResult:
        self._result_bytes += size
        _require(self._result_bytes <= self._limits.result_bytes)
        result = _result(_typed(event["data"], dict), is_main=event["kind"] == "execute_result")
        display = event["display"] if isinstance(event["display"], str) else None
        if event["kind"] == "update_display_data" and display in self._displays:
            self._results[self._displays[display]] = result
            return result
        _require(len(self._results) - self._has_spare_value < self._limits.results)
        if display:
            self._displays[display] = len(self._results)
        self._results.append(result)
        return result

    def _end(self, event: dict[str, Any]) -> None:
        _require(event["status"] in get_args(Status) and not self._is_done)
        count = event.get("count")
        self.kernel_id, self._is_done = _text(event.get("kernel", "")), True
        self._execution = Execution(
            status=event["status"],
            stdout=self._streams["stdout"].decode(),
            stderr=self._streams["stderr"].decode(),
            results=tuple(self._results),
            error=self._error,
            state_lost=self._lost,
            execution_count=None if count is None else _typed(count, int),
            dropped_results=_typed(event.get("dropped", 0), int),
        )


def _garbled() -> KernelError:
    return KernelError("The kernel's answer is garbled or too large. Restart the kernel.")


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _text(value: object, longest: int = _MAX_TEXT) -> str:
    text = _typed(value, str)
    _require(len(text) <= longest)
    return _encodable(text)


def _encodable(text: str) -> str:
    """Replace halves of surrogate pairs, which JSON can carry and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def _sentence(value: object) -> str:
    """Make a message safe to print, since an exception's is often shown on a terminal."""
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in _text(value))


def _result(data: dict[str, Any], *, is_main: bool) -> CodeResult:
    """Read a result. Code may display any bundle, so a format that is wrong is only left out."""

    def text(media_type: str) -> str | None:
        return _encodable(value) if isinstance(value := data.get(media_type), str) else None

    def picture(media_type: str, signature: bytes) -> bytes | None:
        with contextlib.suppress(binascii.Error, ValueError):
            content = base64.b64decode(text(media_type) or "")
            return content if content.startswith(signature) else None
        return None

    return CodeResult(
        is_main=is_main,
        text=text("text/plain"),
        html=text("text/html"),
        markdown=text("text/markdown"),
        svg=text("image/svg+xml"),
        latex=text("text/latex"),
        png=picture("image/png", b"\x89PNG\r\n\x1a\n"),
        jpeg=picture("image/jpeg", b"\xff\xd8\xff"),
        json=data.get("application/json"),
        table=_table(data.get(_TABLE)),
        data=data,
    )


def _table(raw: Any) -> Table | None:
    try:
        columns = tuple(_encodable(_typed(name, str)) for name in _typed(raw["columns"], list))
        index, rows = _cells(raw["index"]), tuple(map(_cells, _typed(raw["rows"], list)))
        _require(len(index) == len(rows) and all(len(row) == len(columns) for row in rows))
        height, width = (_typed(each, int) for each in raw["shape"])
    except (ValueError, LookupError, TypeError):
        return None
    return Table(columns=columns, index=index, rows=rows, shape=(height, width))


def _cells(values: object) -> tuple[Cell, ...]:
    cells = _typed(values, list)
    _require(all(isinstance(each, Cell) for each in cells))
    return tuple(_encodable(each) if isinstance(each, str) else each for each in cells)
