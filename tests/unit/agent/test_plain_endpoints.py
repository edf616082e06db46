"""Chat-completions servers as people write them by hand."""

import json
import socket

import pytest

from tests.support.agent_scenario import KEY, events
from tests.support.models import Request

TEXT = "Done\u2028\ud83d"
"""JSON may leave the first odd character raw, and the second is half of an emoji."""


def write(name, **fields):
    arguments = json.dumps({"file_path": name, "content": ""})
    return {"function": {"name": "write", "arguments": arguments}, **fields}


def whole(calls):
    message = {"content": None, "tool_calls": calls} if calls else {"content": TEXT}
    return json.dumps({"choices": [{"message": message}]}, indent=2)


def streamed(calls):
    """With no finish reason."""
    deltas = [{"tool_calls": [call]} for call in calls] or [{"content": TEXT}]
    chunks = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    body = "".join(f"data: {chunk}\r\n\r\n" for chunk in [*chunks, "[DONE]"])
    return body.replace("\\u2028", "\u2028")


@pytest.fixture
def serve(agent, monkeypatch):
    """Has the model's server answer with `bodies` in turn, whatever it is asked."""

    def start(*bodies):
        remaining = iter(bodies)

        def answer(handler):
            raw = handler.rfile.read(int(handler.headers["Content-Length"]))
            agent.model.requests.append(Request(handler.path, handler.headers, raw))
            body = next(remaining).encode()
            handler.send_response(200)
            handler.send_header("Content-Type", "application/json")
            handler.send_header("Content-Length", str(len(body)))
            handler.end_headers()
            handler.wfile.write(body)

        monkeypatch.setattr(agent.model, "answer", answer)

    return start


@pytest.mark.parametrize("form", [whole, streamed])
def test_calls_with_odd_ids_and_indexes_each_get_their_result(agent, serve, form):
    serve(
        form([write("a"), write("b")]),
        form([write("c", id="1", index=0), write("d", id="2", index=0)]),
        form([write("e", id="1", index=0), write("f", id="1", index=1)]),
        form([{"function": {"name": name, "arguments": "{oops"}} for name in ("write", "nope")]),
        form([]),
    )
    run = agent.run(model="gpt-6.2-sol")
    assert (run.report().text, events(run, "retry")) == ("Done\u2028?", [])
    assert sorted(path.name for path in agent.work.iterdir()) == [*"abcdef"]
    assert "not a JSON object" in agent.results[6]
    assert "no tool 'nope'" in agent.results[7]
    messages = agent.model.requests[-1].body["messages"]
    made = [call["id"] for each in messages for call in each.get("tool_calls", ())]
    assert made == [each["tool_call_id"] for each in messages if each["role"] == "tool"]


def test_the_token_budget_holds_without_usage(agent, serve):
    serve(whole([write("a")]), whole([]))
    agent.run(max_tokens=100, ends="exhausted")


def test_a_web_page_is_not_asked_twice(agent, serve):
    serve(f"<html>\n<p>Hello, {KEY}</p>")
    reason = agent.run(ends="failed").report().reason
    assert "Check the base URL. It said: <html> <p>Hello, $" in reason


def test_a_wrong_address_is_named_and_soon_given_up(agent, monkeypatch):
    monkeypatch.setattr("pinfold.agent.llm.models._FIRST_DELAY", 0.001)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        run = agent.run(base_url=f"http://{address}/v1", ends="failed")
    assert address in run.report().reason
    assert len(events(run, "retry")) == 2
