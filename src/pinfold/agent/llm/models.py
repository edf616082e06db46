"""Calls a model through pydantic-ai, and retries transient failures."""

import asyncio
import json
import random
import re
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import urlsplit

from pydantic_ai import exceptions, models
from pydantic_ai.direct import model_request_stream
from pydantic_ai.messages import (
    InstructionPart,
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolReturnPart,
)
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from pinfold.agent import providers
from pinfold.agent.history import TOKEN_COUNTS, History
from pinfold.agent.settings import Settings
from pinfold.model.errors import PinfoldError

_ATTEMPTS = 9
_ATTEMPTS_AT_FIRST_CONTACT = 3
_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_RETRY_AFTER = 0.5, 60, 900
_TEXT_SECONDS = 0.05
_UNKNOWN_WINDOW, _LARGEST_WINDOW = 128_000, 200_000
_ABOUT_ATTACHMENTS = re.compile(r"\b(images?|vision|multimodal|pdf)\b", re.IGNORECASE)
_NEVER_THE_CONTENT = (
    exceptions.ModelAuthenticationError,
    exceptions.ModelQuotaExceededError,
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
)


class ContextFullError(PinfoldError):
    """The provider refused a request as too long for the model's window."""


class AttachmentsRefusedError(PinfoldError):
    """A request with attachments failed for good, and might succeed without them."""


class _TextRecorder:
    """The recorder streams a reply's text into the journal, a few words to an event."""

    def __init__(self, history: History, agent: str) -> None:
        self._history, self._agent = history, agent
        self._held, self._due = "", 0.0

    def write(self, text: str) -> None:
        self._held += text
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._history.record("text", agent=self._agent, text=self._held, durable=False)
        self._held, self._due = "", time.monotonic() + _TEXT_SECONDS


@dataclass(frozen=True)
class Prompt:
    """A prompt is the part of a request that stays the same from step to step."""

    instructions: str
    tools: Sequence[ToolDefinition] = ()

    @cached_property
    def size(self) -> int:
        tools = [(tool.description, tool.parameters_json_schema) for tool in self.tools]
        return len(self.instructions.encode()) + len(json.dumps(tools))


def token_counts(reply: ModelResponse) -> dict[str, int]:
    return {name: getattr(reply.usage, name) for name in TOKEN_COUNTS}


class Model:
    """A model is the client of one LLM. It retries transient failures, and journals each retry."""

    def __init__(self, name: str, settings: Settings, history: History, stack: AsyncExitStack):
        self._name, self._history = name, history
        self._model = _connect(name, settings.base_url, stack)
        known = min(self._model.context_window or _UNKNOWN_WINDOW, _LARGEST_WINDOW)
        self.window = settings.context_window or known

    async def ask(
        self, prompt: Prompt, messages: list[ModelMessage], *, agent: str | None = None
    ) -> ModelResponse:
        """Get a whole reply, and stream its text into the journal as that of `agent`.

        With no `agent`, the text is not journaled, and the reply must be text with no tool calls.
        """
        sink = _TextRecorder(self._history, agent) if agent else None
        attempt = 0
        while True:
            attempt += 1
            try:
                reply = await self._stream(prompt, messages, sink)
                if not sink and not (reply.text or "").strip():
                    if reply.tool_calls:  # Some servers ignore `tool_choice`.
                        prompt = replace(prompt, tools=())
                    raise exceptions.ModelEmptyResponseError(self._name, "The answer had no text")
                return reply
            except exceptions.ModelContextWindowExceededError as error:
                raise ContextFullError(f"{self._name}: {_cause(error)}") from None
            except exceptions.AgentRunError as error:
                delay = _delay(error, attempt)
                if _has_attachments(messages) and _blames_attachments(error, is_last=delay is None):
                    raise AttachmentsRefusedError(_cause(error)) from None
                # A server that has never answered is more likely mistyped than restarting.
                is_unheard_of = _is_unreachable(error) and not self._history.usage["steps"]
                if delay is None or (is_unheard_of and attempt >= _ATTEMPTS_AT_FIRST_CONTACT):
                    raise PinfoldError(self._explanation(error), code="model") from None
                self._history.record(
                    "retry", attempt=attempt, seconds=round(delay, 1), reason=_cause(error)
                )
                await asyncio.sleep(delay)

    def _explanation(self, error: exceptions.AgentRunError) -> str:
        # A base URL from the environment may have a login in it, which must not be shown.
        host = urlsplit(self._model.base_url or "").netloc.rpartition("@")[2]
        text = f"{self._name} at {host}: {_cause(error).rstrip('.')}."
        status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else None
        if status == 401:
            return f"{text} {providers.key_advice(self._name)}"
        if status in (404, 405):
            return f"{text} Check the model's name and the base URL, which often ends in /v1."
        return f"{text} Check the URL, and that it is up." if _is_unreachable(error) else text

    async def _stream(
        self, prompt: Prompt, messages: list[ModelMessage], sink: _TextRecorder | None
    ) -> ModelResponse:
        settings = ModelSettings(cache=True)
        if not sink and prompt.tools:
            settings["tool_choice"] = "none"
        parameters = models.ModelRequestParameters(
            function_tools=list(prompt.tools),
            instruction_parts=[InstructionPart(prompt.instructions)],
        )
        async with model_request_stream(
            self._model, messages, model_settings=settings, model_request_parameters=parameters
        ) as stream:
            async for event in stream:
                if not sink:
                    continue
                if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    sink.write(event.part.content)
                elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    sink.write(event.delta.content_delta)
                else:
                    sink.flush()
        response = stream.get()
        if response.finish_reason == "content_filter":
            raise exceptions.ContentFilterError("The provider's content filter stopped the answer")
        # Google's truncated streams can be detected only by their missing finish reason.
        is_whole = response.state == "complete" and self._model.system != "google"
        if response.finish_reason == "error" or not (response.finish_reason or is_whole):
            raise exceptions.ModelAPIError(self._name, "The answer broke off")
        return response


def _delay(error: exceptions.AgentRunError, attempt: int) -> float | None:
    """Return the seconds to wait before the next try, or None if there should be none."""
    final = (exceptions.ModelRequestRejectedError, exceptions.ModelQuotaExceededError)
    if not isinstance(error, exceptions.ModelAPIError) or isinstance(error, final):
        return None
    status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else 500
    if attempt == _ATTEMPTS or (status < 500 and status not in (408, 409, 429)):
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= _LONGEST_RETRY_AFTER else None
    return min(_FIRST_DELAY * 2.0 ** (attempt - 1), _LONGEST_DELAY) * random.uniform(0.75, 1.25)


def _has_attachments(messages: list[ModelMessage]) -> bool:
    parts = (part for message in messages for part in message.parts)
    return any(isinstance(part, ToolReturnPart) and part.files for part in parts)


def _blames_attachments(error: exceptions.AgentRunError, *, is_last: bool) -> bool:
    """Tell whether to try without the attachments.

    Servers refuse one with any status and any words, so every last failure counts unless it has
    another cause. llama.cpp's and Ollama's status is 500, and only their words spare the retries.
    """
    is_outage = isinstance(error, exceptions.ModelHTTPError) and error.status_code > 501
    if is_outage or _is_unreachable(error) or isinstance(error, _NEVER_THE_CONTENT):
        return False
    return is_last or bool(_ABOUT_ATTACHMENTS.search(_cause(error)))


def _is_unreachable(error: exceptions.AgentRunError) -> bool:
    return isinstance(error, exceptions.ModelConnectionError) and error.phase == "connect"


def _cause(error: exceptions.AgentRunError) -> str:
    text = error.message
    if isinstance(error, exceptions.ModelHTTPError):
        body = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
        said = body.get("message", body) if isinstance(body, dict) else body
        text = f"HTTP {error.status_code}, {said}"
    return providers.quoted(text)


def _connect(model: str, base_url: str | None, stack: AsyncExitStack) -> models.Model:
    """Build a model's client, importing only its provider's library, since each takes seconds.

    The libraries' retries are off, because `Model.ask` retries, and journals each retry.
    """
    provider, _, name = model.partition(":")
    key = providers.api_key(model, base_url)
    if provider == "anthropic":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        root = base_url and base_url.rstrip("/").removesuffix("/v1")
        anthropic = AsyncAnthropic(api_key=key, base_url=root, max_retries=0)
        stack.push_async_callback(anthropic.close)
        return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=anthropic))
    if provider == "google":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        google = GoogleProvider(api_key=key, base_url=base_url)
        stack.push_async_exit(google)
        return GoogleModel(name, provider=google)

    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai import OpenAIProvider

    from pinfold.agent.llm.compatible import CompatibleClient

    http = CompatibleClient() if base_url else None
    client = AsyncOpenAI(api_key=key, base_url=base_url, max_retries=0, http_client=http)
    stack.push_async_callback(client.close)
    openai = OpenAIProvider(openai_client=client)
    if not base_url:
        return OpenAIResponsesModel(name, provider=openai)
    profile = OpenAIModelProfile(
        # Without this, a stream that was cut would pass for a whole answer.
        openai_chat_streaming_requires_finish_reason=True,
        # A gateway may serve OpenAI's models without OpenAI's own restriction.
        openai_chat_function_tools_require_reasoning_off=False,
    )
    return OpenAIChatModel(name, provider=openai, profile=profile)
