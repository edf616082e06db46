"""How each provider spells a conversation and a reply. `calls` are pairs of an id and a `Call`."""

import json
import re
import uuid

_OUTPUT_TOKENS = 10


def for_path(path):
    endings = {
        "/chat/completions": Chat,
        "/responses": Responses,
        "/messages": Anthropic,
        ":streamGenerateContent": Google,
    }
    return next((it for end, it in endings.items() if path.partition("?")[0].endswith(end)), None)


def _text(content):
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if "text" in part)
    return content or ""


def _words(text):
    return re.findall(r"\S+\s*|\s+", text)


def _halves(call):
    text = json.dumps(call.arguments)
    return text[: len(text) // 2], text[len(text) // 2 :]


class Chat:
    @staticmethod
    def read(body):
        turns = [(each["role"], _text(each.get("content"))) for each in body["messages"]]
        system = [turn for turn in turns if turn[0] in ("system", "developer")]
        tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        return "\n".join(text for _, text in system), tools, [t for t in turns if t not in system]

    @staticmethod
    def whole(request, reply, calls):
        made = [
            {"id": key, "type": "function", "function": {"name": call.name, "arguments": text}}
            for key, call in calls
            for text in [json.dumps(call.arguments)]
        ]
        message = {"role": "assistant", "content": reply.text, "tool_calls": made or None}
        reason = "length" if reply.out_of_tokens else "tool_calls" if calls else "stop"
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": 1,
            "model": request.body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": request.tokens,
                "completion_tokens": _OUTPUT_TOKENS,
                "total_tokens": request.tokens + _OUTPUT_TOKENS,
            },
        }

    @staticmethod
    def stream(request, reply, calls):
        whole = Chat.whole(request, reply, calls) | {"object": "chat.completion.chunk"}

        def chunk(reason=None, **delta):
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            return whole | {"choices": [choice], "usage": None}

        yield chunk(role="assistant")
        yield from (chunk(content=word) for word in _words(reply.text))
        for index, (key, call) in enumerate(calls):
            first, second = _halves(call)
            start = {"name": call.name, "arguments": first}
            yield chunk(
                tool_calls=[{"index": index, "id": key, "type": "function", "function": start}]
            )
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": second}}])
        yield chunk(whole["choices"][0]["finish_reason"])
        yield whole | {"choices": []}
        yield "[DONE]"


class Responses:
    """Streamed only. Each reply has a message, so that they can be counted."""

    @staticmethod
    def read(body):
        turns = [
            (item.get("role", "tool"), _text(item["content" if "role" in item else "output"]))
            for item in body["input"]
            if "role" in item or "output" in item
        ]
        system = [turn for turn in turns if turn[0] in ("system", "developer")]
        prompt = "\n".join([body.get("instructions") or "", *(text for _, text in system)])
        tools = [tool.get("name") for tool in body.get("tools", ())]
        return prompt, tools, [turn for turn in turns if turn not in system]

    @staticmethod
    def stream(request, reply, calls):
        unique = uuid.uuid4().hex
        response = {"id": f"resp_{unique}", "object": "response", "created_at": 1, "output": []}
        response |= {"model": request.body["model"], "status": "in_progress"}
        yield {"type": "response.created", "response": response}
        message = {"type": "message", "id": f"msg_{unique}", "role": "assistant", "content": []}
        yield {"type": "response.output_item.added", "output_index": 0, "item": message}
        place = {"item_id": message["id"], "output_index": 0, "content_index": 0, "logprobs": []}
        for word in _words(reply.text or "."):
            yield {"type": "response.output_text.delta", "delta": word, **place}
        said = {"type": "output_text", "text": reply.text or ".", "annotations": []}
        items = [message | {"content": [said], "status": "completed"}]
        yield {"type": "response.output_item.done", "output_index": 0, "item": items[0]}
        for index, (key, call) in enumerate(calls, 1):
            item = {"type": "function_call", "id": f"fc_{unique}{index}", "call_id": key}
            items.append(item | {"name": call.name, "arguments": json.dumps(call.arguments)})
            for stage in ("added", "done"):
                kind = f"response.output_item.{stage}"
                yield {"type": kind, "output_index": index, "item": items[-1]}
        usage = {"input_tokens": request.tokens, "output_tokens": _OUTPUT_TOKENS}
        usage["total_tokens"] = sum(usage.values())
        done = {"status": "completed", "output": items, "usage": usage}
        yield {"type": "response.completed", "response": response | done}


class Anthropic:
    @staticmethod
    def read(body):
        turns = []
        for message in body["messages"]:
            content = message["content"]
            if isinstance(content, str) or message["role"] != "user":
                turns.append((message["role"], _text(content)))
                continue
            for block in content:
                is_result = block["type"] == "tool_result"
                text = _text(block.get("content")) if is_result else block.get("text", "")
                turns.append(("tool" if is_result else "user", text))
        return _text(body.get("system")), [tool["name"] for tool in body.get("tools", ())], turns

    @staticmethod
    def whole(request, reply, calls):
        said = [{"type": "text", "text": reply.text}] if reply.text else []
        made = [
            {"type": "tool_use", "id": key, "name": call.name, "input": call.arguments}
            for key, call in calls
        ]
        reason = "max_tokens" if reply.out_of_tokens else "tool_use" if calls else "end_turn"
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": request.body["model"],
            "content": said + made,
            "stop_reason": reason,
            "stop_sequence": None,
            "usage": {"input_tokens": request.tokens, "output_tokens": _OUTPUT_TOKENS},
        }

    @staticmethod
    def stream(request, reply, calls):
        whole = Anthropic.whole(request, reply, calls)
        yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
        remaining = (call for _, call in calls)
        for index, block in enumerate(whole["content"]):
            if block["type"] == "text":
                empty = block | {"text": ""}
                deltas = [{"type": "text_delta", "text": word} for word in _words(reply.text)]
            else:
                empty, halves = block | {"input": {}}, _halves(next(remaining))
                deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves]
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": _OUTPUT_TOKENS}}
        yield {"type": "message_stop"}


class Google:
    """Streamed only."""

    @staticmethod
    def read(body):
        turns = []
        for content in body["contents"]:
            if content["role"] == "model":
                turns.append(("assistant", _text(content["parts"])))
                continue
            for part in content["parts"]:
                result = part.get("functionResponse")
                turns.append(
                    ("tool", str(result["response"])) if result else ("user", part.get("text", ""))
                )
        groups = body.get("tools", ())
        tools = [tool["name"] for group in groups for tool in group["functionDeclarations"]]
        return _text(body.get("systemInstruction", {}).get("parts")), tools, turns

    @staticmethod
    def stream(request, reply, calls):
        def chunk(parts, **more):
            usage = {"promptTokenCount": request.tokens, "candidatesTokenCount": _OUTPUT_TOKENS}
            candidate = {"content": {"role": "model", "parts": parts}, **more}
            return {"candidates": [candidate], "usageMetadata": usage}

        yield from (chunk([{"text": word}]) for word in _words(reply.text))
        made = [{"functionCall": {"name": call.name, "args": call.arguments}} for _, call in calls]
        yield chunk(made, finishReason="MAX_TOKENS" if reply.out_of_tokens else "STOP")
