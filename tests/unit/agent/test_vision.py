"""Pictures and PDFs on their way to a model, and out of its context again."""

import base64
import shutil

import httpx
import pytest

from pinfold.agent import Run
from tests.support.agent_scenario import events
from tests.support.models import Call, Failure, Reply
from tests.support.pictures import animation, drawn, noise, pdf, rotten

CLAUDE = "anthropic:claude-sonnet-4-6"
DONE = Reply("Done.")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("pinfold.agent.llm.models._FIRST_DELAY", 0.001)


@pytest.fixture(
    params=[
        "scripted",
        CLAUDE,
        pytest.param("openai:gpt-6.2-sol", marks=pytest.mark.slow),
        pytest.param("google:gemini-3.8-flash", marks=pytest.mark.slow),
    ]
)
def provider(request, agent, monkeypatch):
    if not request.param.startswith("openai:"):
        return {"model": request.param}
    monkeypatch.setenv("OPENAI_BASE_URL", agent.model.url + "/v1")
    return {"model": request.param, "base_url": None}


@pytest.fixture
def look(agent):
    """Makes files, and a reply that reads them all."""

    def reply(*files):
        names = [f"file-{len([*agent.work.iterdir()]) + n}" for n in range(len(files))]
        for name, data in zip(names, files, strict=True):
            (agent.work / name).write_bytes(data)
        return Reply("", *(Call("read", file_path=name) for name in names))

    return reply


def seen(request):
    return [each.data for each in request.attachments]


def stored(run):
    return [path.read_bytes() for path in (run._folder.directory / "attachments").iterdir()]


def numbered(count, **options):
    return [drawn(colour=(n, 0, 0), **options) for n in range(count)]


def test_the_model_sees_what_it_reads(agent, look, provider):
    pictures = [drawn(), drawn("JPEG"), drawn("WEBP")]
    run = agent.run(look(*pictures, b"words", pdf(2), animation()), DONE, **provider)
    assert not agent.model.refused
    *same, document, still = agent.model.requests[-1].attachments
    assert [each.data for each in same] == pictures
    assert still.image.size == (64, 48)
    assert [page.extract_text() for page in document.pages] == ["Sheet 1", "Sheet 2"]
    assert "is a picture of 64x48 pixels" in agent.results[0]
    first = min(events(run, "tool_result"), key=lambda event: event["call"])
    assert first["attachments"][0]["media_type"] == "image/png"


def test_a_picture_that_the_provider_refuses_does_not_end_the_run(agent, look, provider):
    run = agent.run(look(rotten()), look(drawn()), DONE, **provider)
    assert len(agent.model.refused) == 1
    assert "provider refused" in agent.results[0]
    assert "Could not process" in events(run, "notice")[0]["text"]
    run.send("More.")
    assert agent.drive(Run.get(run.id)).status == "finished"
    assert len(agent.model.refused) == 1
    assert seen(agent.model.requests[-1]) == stored(run) == [drawn()]


@pytest.mark.parametrize(
    ("failure", "tries"),
    [
        (Failure(400, "unknown variant `image_url`, expected `text`"), 1),
        (Failure(404, "No endpoints found that support image input"), 1),
        (Failure(413, "Request Entity Too Large"), 1),
        (Failure(500, "image input is not supported by this server"), 1),
        (Failure(500, "Internal error"), 9),
    ],
)
def test_a_model_without_vision_is_told_so_and_goes_on(agent, look, failure, tries):
    agent.run(look(drawn()), lambda request: failure if request.attachments else DONE)
    assert sum(bool(request.attachments) for request in agent.model.requests) == tries
    assert failure.message in agent.results[0]


def test_a_model_that_takes_no_pdf_gets_its_text(agent, look):
    agent.run(look(pdf(1)), lambda request: Failure(400) if request.attachments else DONE)
    assert "Sheet 1" in agent.results[0]


def test_a_server_that_takes_one_picture_gets_the_latest(agent, look):
    first, second = numbered(2)
    agent.run(look(first), look(second), lambda r: Failure(400) if r.attachments[1:] else DONE)
    assert seen(agent.model.requests[-1]) == [second]
    assert "no longer shown" in agent.results[0]


@pytest.mark.parametrize("status", [401, 429, 502, 503])
def test_a_failure_with_another_cause_keeps_the_picture(agent, look, status):
    run = agent.run(look(drawn()), Failure(status), ends="failed")
    agent.model.script = lambda _: DONE
    (agent.work / "file-0").unlink()
    run.resume()
    assert agent.drive(Run.get(run.id)).status == "finished"
    assert seen(agent.model.requests[-1]) == [drawn()]


def test_a_refusal_of_something_else_still_fails_the_run(agent, look):
    run = agent.run(look(drawn()), look(drawn()), Failure(400, "No."), ends="failed")
    assert run.report().reason.endswith("HTTP 400, No.")


def test_a_run_goes_on_without_its_stored_pictures(agent, look):
    run = agent.run(look(drawn()), DONE)
    shutil.rmtree(run._folder.directory / "attachments")
    run.send("More.")
    assert agent.drive(run).status == "finished"
    assert "no longer shown" in agent.results[0]


def test_old_pictures_leave_in_batches_and_are_deleted(agent, look):
    pictures = numbered(24, size=(2100, 8))
    run = agent.run(*map(look, pictures), DONE, model=CLAUDE)
    assert not agent.model.refused
    counts = [len(request.attachments) for request in agent.model.requests]
    assert counts == [*range(21), 10, 11, 12, 13]
    assert seen(agent.model.requests[-1]) == pictures[-13:]
    assert sorted(stored(run)) == sorted(pictures[-13:])


def test_one_reply_cannot_ask_for_more_than_a_request_holds(agent, look):
    pictures = numbered(22, size=(2100, 8))
    agent.run(look(*pictures), DONE, model=CLAUDE)
    assert (seen(agent.model.requests[-1]), agent.model.refused) == (pictures[:20], [])
    assert ["lack of room" in result for result in agent.results] == [False] * 20 + [True] * 2


@pytest.mark.slow
def test_heavy_pictures_fit_googles_request_and_stay_out_of_the_journal(agent, look):
    pictures = [noise(3_900_000, seed) for seed in range(5)]
    run = agent.run(*map(look, pictures), look(*pictures), DONE, model="google:gemini-3.8-flash")
    assert not agent.model.refused
    assert [len(request.attachments) for request in agent.model.requests] == [0, 1, 2, 3, 1, 2, 3]
    assert not events(run, "compaction")
    assert (run._folder.directory / "journal").stat().st_size < 50_000


def test_pictures_count_against_the_window_by_their_pixels(agent, look):
    pictures = numbered(12, size=(1280, 800))
    run = agent.run(*map(look, pictures), DONE, context_window=12_000)
    assert max(request.tokens for request in agent.model.requests) < 12_000
    assert [seen(request)[-1] for request in agent.model.requests[1:]] == pictures
    assert events(run, "compaction")[0]["kind"] == "elided"
    assert "no longer shown" in agent.results[0]
    assert len(stored(run)) == len(agent.model.requests[-1].attachments)


def test_a_summary_replaces_old_pictures_and_spares_the_latest(agent, look):
    pictures = numbered(4, size=(1280, 800))
    replies = iter([*(Reply("word " * 1500, *look(each).calls) for each in pictures), DONE])

    def script(request):
        return Reply("I looked.") if request.body.get("tool_choice") == "none" else next(replies)

    run = agent.run(script, context_window=12_000)
    assert "summarised" in [event["kind"] for event in events(run, "compaction")]
    assert "I looked." in agent.model.requests[-1].turns[0][1]
    assert seen(agent.model.requests[-1]) == stored(run) == pictures[-1:]


def test_the_smallest_window_holds_the_largest_picture_and_no_more(agent, look):
    large = drawn(size=(8000, 3750), mode="1", colour=0)
    agent.run(look(large, large), DONE, context_window=12_000)
    assert (seen(agent.model.requests[-1]), agent.model.refused) == ([large], [])


def test_a_subagent_sees_pictures_and_leaves_none(agent, look):
    reading = look(drawn())

    def script(request):
        if "task" not in request.tools:
            return Reply(f"I saw {len(request.attachments)}.") if request.step else reading
        ask = Call("task", subagent_type="explorer", task="Look", instructions="At it.")
        return DONE if request.step else Reply("", ask)

    run = agent.run(script)
    assert (agent.results, stored(run)) == (["I saw 1."], [])


@pytest.mark.parametrize(
    ("files", "media_type", "said"),
    [
        (lambda: [drawn()], "image/jpeg", "does not match"),
        (lambda: [drawn("BMP")], "image/bmp", "validation error"),
        (lambda: [noise(4_000_000)], "image/png", "5 MB"),
        (lambda: [drawn(size=(8001, 1))], "image/png", "8000 pixels"),
        (lambda: [drawn(size=(2001, 1))] * 21, "image/png", "2000 pixels"),
        (lambda: [drawn()] * 101, "image/png", "Too much media"),
    ],
)
def test_the_scripted_provider_refuses_what_the_real_one_does(agent, files, media_type, said):
    source = {"type": "base64", "media_type": media_type}
    content = [
        {"type": "image", "source": source | {"data": base64.b64encode(data).decode()}}
        for data in files()
    ]
    body = {"messages": [{"role": "user", "content": content}]}
    answer = httpx.post(f"{agent.model.url}/v1/messages", json=body, trust_env=False, timeout=60)
    assert (answer.status_code, said in answer.text) == (400, True)
