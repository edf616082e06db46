"""This module talks to chat-completions servers that only resemble OpenAI's."""

import json
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from openai import DefaultAsyncHttpxClient

from pinfold.agent.providers import quoted
from pinfold.model.errors import PinfoldError

_DONE = b"data: [DONE]\n\n"
_EVENT_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b":")


class CompatibleClient(DefaultAsyncHttpxClient):
    """This HTTP client turns any successful answer into the stream that `openai` expects."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        if not response.is_success:
            return response
        headers = {"Content-Type": "text/event-stream"}
        return httpx2.Response(200, headers=headers, stream=_Events(response), request=request)


class _Events(httpx2.AsyncByteStream):
    """Relays a response as server-sent events, and fixes common deviations from OpenAI's format."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response
        self._has_finished = False
        self._calls = 0
        self._open_calls: dict[object, tuple[object, int]] = {}
        """Maps the server's tool-call index to the id and our index of the latest call with it."""

    async def aclose(self) -> None:
        await self._response.aclose()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Yield the events. Streams are detected by the body, as content types are often wrong."""
        lines, is_stream = _lines(self._response), False
        async for line in lines:
            is_stream = is_stream or line.startswith(_EVENT_FIELDS)
            if is_stream:
                yield self._relayed(line)
            elif line.strip():
                body = b"".join([line, *[rest async for rest in lines]])
                yield self._event(_as_chunk(body)) + b"\n" + self._ending()

    def _relayed(self, line: bytes) -> bytes:
        field, _, data = line.partition(b":")
        if field != b"data":
            return line
        if data.strip() == b"[DONE]":
            return self._ending()
        try:
            return self._event(json.loads(data))
        except (ValueError, TypeError, AttributeError):
            return line  # `openai` will report the malformed event.

    def _event(self, chunk: Any) -> bytes:
        for choice in chunk.get("choices") or ():
            self._has_finished |= bool(choice.get("finish_reason"))
            for call in (choice.get("delta") or {}).get("tool_calls") or ():
                call["index"] = self._index_of(call)
        # Half of a surrogate pair could be neither stored nor sent back.
        return b"data: %s\n" % json.dumps(chunk, ensure_ascii=False).encode(errors="replace")

    def _index_of(self, call: Any) -> int:
        """Number a tool call ourselves, since some servers give every call the index 0, or none."""
        theirs, call_id = call.get("index"), call.get("id")
        known_id, ours = self._open_calls.get(theirs, (None, None))
        is_named = (call.get("function") or {}).get("name")
        if ours is None or (is_named and (theirs is None or (call_id and call_id != known_id))):
            ours, self._calls = self._calls, self._calls + 1
            self._open_calls[theirs] = call_id, ours
        return ours

    def _ending(self) -> bytes:
        """Return the stream's last events, with a finish reason if the server gave none."""
        if self._has_finished:
            return _DONE
        finish = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        return self._event(finish) + b"\n" + _DONE


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Split a body at LF only. `aiter_lines` also splits at characters that JSON leaves raw."""
    partial = b""
    async for data in response.aiter_bytes():
        *lines, partial = (partial + data).split(b"\n")
        for line in lines:
            yield line + b"\n"
    if partial:
        yield partial


def _as_chunk(body: bytes) -> Any:
    """Turn a whole completion, from a server that ignores `stream`, into one streamed chunk."""
    try:
        completion = json.loads(body)
        if not completion.get("error"):
            choice = completion["choices"][0]
            choice["delta"] = choice.pop("message")
            for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
                call["index"] = index
    except (ValueError, LookupError, TypeError, AttributeError):
        raise PinfoldError(
            "The model's server did not answer with a chat completion. Check the base URL. "
            f"It said: {quoted(body.decode(errors='replace'))}",
            code="model",
        ) from None
    return completion
