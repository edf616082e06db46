"""The code in a kernel can make its command print anything."""

import json

import pytest

from pinfold.model.interpreter.calls import Limits
from pinfold.model.interpreter.records import KernelError
from pinfold.model.interpreter.replies import Reply

LIMITS = Limits(head=100, tail=100, results=3, result_bytes=1000)
END = {"type": "end", "status": "ok"}


def result(**data):
    return {"type": "result", "kind": "display_data", "display": None, "data": data}


def read(*lines):
    reply = Reply(LIMITS)
    for line in lines:
        data = line if isinstance(line, bytes) else json.dumps(line).encode() + b"\n"
        for piece in (data[:5], data[5:]):
            list(reply.feed(piece))
    return reply.execution()


@pytest.mark.parametrize(
    "lines",
    [
        *([b"words\n"], [b"\xff\n"], [b"[" * 100_000 + b"\n"], [[]], [1], [{"type": "other"}]),
        [b" " * 2**21],
        [{"type": "stdout", "text": 1}],
        [{"type": "stdout", "text": "x" * 200}] * 2,
        [result()] * 4,
        [{**result(), "kind": "update_display_data", "display": str(n)} for n in range(4)],
        [{"type": "value", "text": ""}] * 2,
        [result(text="x" * 600)] * 2,
        [{**result(), "data": []}],
        [{"type": "error", "name": "E", "value": "", "traceback": "x" * 30_000}],
        [{"type": "lost", "code": "other", "message": ""}],
        [{"type": "end", "status": "fine"}],
        [{**END, "count": "1"}],
    ],
    ids=lambda lines: str(lines)[:40],
)
def test_what_is_wrong_or_past_a_limit_is_refused(lines):
    with pytest.raises(KernelError, match="garbled or too large"):
        read(*lines, END)


def test_a_reply_without_its_end_is_no_result():
    with pytest.raises(KernelError, match="without an answer"):
        read({"type": "stdout", "text": "so far"})


def test_text_can_be_encoded_and_a_message_can_be_printed():
    assert read({"type": "stdout", "text": "a\ud800"}, END).stdout == "a?"
    with pytest.raises(KernelError, match=r"^\?\[2J$"):
        read({"type": "failed", "code": [], "message": "\x1b[2J"})


@pytest.mark.parametrize("rows", [[[1, 2]], [[{}]], [], "a", None])
def test_a_wrong_table_or_picture_is_left_out(rows):
    table = {"columns": ["a"], "index": [0], "rows": rows, "shape": [1, 1]}
    data = {"application/vnd.pinfold.table+json": table, "image/png": "PGh0bWw+", "image/jpeg": "é"}
    [only] = read(result(**data), END).results
    assert (only.table, only.png, only.jpeg) == (None, None, None)
