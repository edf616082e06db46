"""Providers, retries, budgets and the context window."""

import json

import pytest

from pinfold.agent import Run, Settings, journal
from pinfold.model.errors import InvalidRequestError
from pinfold.workspace import WorkspaceState
from tests.support.agent_scenario import KEY, bash, events
from tests.support.models import Call, Failure, Reply

FORMATS = ["scripted", "anthropic:claude-sonnet-4-6", "google:gemini-3.8-flash"]
READ = Reply("", Call("read", file_path="file"))


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("pinfold.agent.llm.models._FIRST_DELAY", 0.001)


def one_by_one(*replies):
    remaining = iter(replies)
    return lambda _: next(remaining)


@pytest.mark.parametrize("model", [*FORMATS[:2], pytest.param(FORMATS[2], marks=pytest.mark.slow)])
@pytest.mark.slow
def test_overloads_and_broken_streams_are_retried(agent, model):
    never = Call("write", file_path="never", content="")
    script = one_by_one(
        Failure(429),
        Failure(529 if "claude" in model else 503),
        Reply("Half of this is sent, and no more.", never, cut="reset"),
        Reply("Half of this is sent, and no more.", never, cut="clean"),
        Reply("", Call("write", file_path="file", content="")),
        Reply("Whole."),
    )
    run = agent.run(script, model=model)
    assert (run.report().text, len(events(run, "retry"))) == ("Whole.", 4)
    assert [path.name for path in agent.work.iterdir()] == ["file"]
    usage = run.report().usage
    assert usage["input_tokens"] == sum(request.tokens for request in agent.model.requests[-2:])
    assert (usage["steps"], usage["output_tokens"]) == (2, 20)


@pytest.mark.slow
def test_openai_itself_is_asked_through_responses(agent, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", agent.model.url + "/v1")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    script = one_by_one(Reply("a b c d", cut="clean"), bash("echo hello"), Reply("Done."))
    agent.run(script, model=None, base_url=None)
    assert (agent.model.requests[-1].path, "hello" in agent.results[0]) == ("/v1/responses", True)


@pytest.mark.slow
def test_retry_after_is_honoured(agent):
    run = agent.run(one_by_one(Failure(429, retry_after=1), Reply("Done.")))
    [retry], [response] = events(run, "retry"), events(run, "response")
    assert retry["seconds"] == 1 <= response["time"] - retry["time"]


def test_a_refusal_is_not_retried_and_its_key_is_not_stored(agent):
    run = agent.run(Failure(401, f"{KEY} is wrong."), ends="failed")
    assert len(agent.model.requests) == 1
    assert run.report().reason.endswith("_API_KEY is wrong. Check OPENAI_API_KEY.")
    assert KEY not in json.dumps([*run.events()])


def test_retries_end_and_the_run_can_be_resumed(agent):
    run = agent.run(Failure(500), ends="failed")
    assert len(agent.model.requests) == 9
    agent.model.script = lambda _: Reply("Back.")
    run.resume()
    assert agent.drive(run).text == "Back."


def test_a_reply_cut_at_its_length_limit_goes_on(agent):
    assert agent.run(Reply("So", out_of_tokens=True), Reply("on.")).report().text == "on."


@pytest.mark.parametrize(("budget", "steps"), [({"max_steps": 2}, 2), ({"max_tokens": 100}, 1)])
def test_a_budget_ends_the_turn_with_every_call_answered(agent, budget, steps):
    run = agent.run(bash("echo x >> counter"), ends="exhausted", **budget)
    assert (agent.work / "counter").read_text() == "x\n" * steps
    run.resume()
    assert agent.drive(run).usage["steps"] == 2 * steps
    assert (agent.work / "counter").read_text() == "x\n" * 2 * steps


def test_anthropic_is_asked_to_cache(agent):
    agent.run(Reply("Done."), model=FORMATS[1])
    body = agent.model.requests[0].body
    assert all("cache_control" in part for part in (body, body["system"][-1], body["tools"][-1]))


def test_no_blank_text_or_unanswered_call_is_sent_back(agent):
    replies = Reply("\n\n", *READ.calls), Reply(" "), Reply("Done.")
    (agent.work / "file").touch()
    run = agent.run(*replies, model=FORMATS[1])
    run.send("More.")
    agent.drive(run)
    blocks = [b for each in agent.model.requests[-1].body["messages"] for b in each["content"]]
    assert all(block["text"].strip() for block in blocks if block["type"] == "text")
    assert [block["type"] for block in blocks][1:3] == ["tool_use", "tool_result"]


def reading(steps, *, refuse_above=None):
    made = iter(range(1, steps + 1))

    def script(request):
        if refuse_above and request.tokens > refuse_above:
            return Failure(400, "maximum context length exceeded", code="context_length_exceeded")
        if request.body.get("tool_choice") == "none":
            return Reply("I have been reading.")
        return READ if next(made) < steps else Reply("Done.")

    return script


@pytest.mark.parametrize("steps", [100, pytest.param(500, marks=pytest.mark.slow)])
def test_a_long_run_stays_in_its_window_at_a_flat_cost(agent, monkeypatch, steps):
    (agent.work / "file").write_text("some words on a line\n" * 60)
    reads, read = [], journal.Journal.read
    monkeypatch.setattr(journal.Journal, "read", lambda self: reads.append(1) or read(self))
    run = agent.run(reading(steps), task="Read, $carefully.", context_window=12_000)
    assert len(reads) == 1

    requests = agent.model.requests
    assert max(request.tokens for request in requests) < 12_000
    fifth = len(requests) // 5
    early, late = (
        sum(r.size for r in part) for part in (requests[fifth : 3 * fifth], requests[-2 * fifth :])
    )
    assert late < 1.2 * early
    lines = (run._folder.directory / "journal").read_bytes().splitlines()
    assert sum(map(len, lines[-100:])) < 1.2 * sum(map(len, lines[20:120]))

    for request in requests:
        roles = "".join(role[0] for role, _ in request.turns)
        assert roles.count("at") == roles.count("a") == roles.count("t")
        assert "Read, $carefully." in request.turns[0][1]
    compactions = [event["kind"] for event in events(run, "compaction")]
    assert compactions[0] == "elided"
    assert "summarised" in compactions
    assert "I have been reading." in requests[-1].turns[0][1]
    cached = sum(
        new.body["messages"][: len(old.body["messages"])] == old.body["messages"]
        for old, new in zip(requests, requests[1:], strict=False)  # noqa: RUF007
    )
    assert cached > 0.8 * len(requests)
    results = {event["text"] for event in events(run, "tool_result")}
    assert [text.count("some words") for text in results] == [60]


@pytest.mark.slow
def test_a_window_smaller_than_thought_is_learnt_from_the_refusal(agent):
    (agent.work / "file").write_text("some words on a line\n" * 600)
    run = agent.run(reading(12, refuse_above=16_000))
    assert events(run, "compaction")


def test_a_summary_is_had_from_a_server_that_ignores_tool_choice(agent):
    def script(request):
        if not request.tools:
            return Reply("I have been reading.")
        is_over = "I have been reading." in request.turns[0][1]
        return Reply("Done.") if is_over else Reply("", Call("read", file_path="x" * 6000))

    run = agent.run(script, context_window=12_000)
    assert events(run, "compaction")[-1]["kind"] == "summarised"


def test_one_huge_result_cannot_fill_the_window(agent):
    (agent.work / "file").write_text("some words on a line\n" * 2000)
    agent.run(Reply("", *READ.calls * 5), Reply("Done."), context_window=12_000)
    assert agent.model.requests[-1].tokens < 6000


@pytest.mark.parametrize(
    ("model", "base_url", "keys", "expected"),
    [
        (None, None, ["GOOGLE"], "google:gemini"),
        (None, None, ["OPENAI", "ANTHROPIC"], "anthropic:claude"),
        ("claude-x", None, ["ANTHROPIC"], "anthropic:claude-x"),
        ("qwen3:8b", "http://127.0.0.1:1/v1", [], "openai:qwen3:8b"),
        (None, "http://127.0.0.1:1/v1", ["ANTHROPIC"], "openai:default"),
        (None, None, [], "No model has a key"),
        ("gpt-6", None, ["ANTHROPIC"], "Set OPENAI_API_KEY"),
        ("llama", None, ["OPENAI"], "Whose model"),
        ("x", "https://me:secret@host/v1", [], "cannot hold a login"),
        ("x", "localhost:8080", [], "must look like"),
    ],
)
def test_choosing_a_model(monkeypatch, model, base_url, keys, expected):
    for provider in {"ANTHROPIC", "OPENAI", "GOOGLE"} - {*keys}:
        monkeypatch.delenv(f"{provider}_API_KEY")
    try:
        run = Run.create("x", WorkspaceState("pinfold"), Settings(model=model, base_url=base_url))
        said = run.settings.model
    except InvalidRequestError as error:
        said = error.message
    assert expected in said
