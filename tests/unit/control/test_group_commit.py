"""Writes that wait for the catalog's thread commit together, yet each stands or falls alone."""

import asyncio
import contextlib
import threading
from contextlib import closing

import pytest
import sqlalchemy as sa

from pinfold.control.catalog.writer import MAX_GROUP
from pinfold.control.events.feed import Events
from pinfold.control.events.notices import Audience, Notice
from pinfold.control.events.tracing import Trace, tracing
from pinfold.model.errors import StorageFullError
from pinfold.model.records import ImageName, new_id
from pinfold.model.tokens import Caller
from tests.support.catalogs import open_catalog

pytestmark = pytest.mark.anyio

NORMAL, FULL = 1, 2


@pytest.fixture
def events():
    return Events()


@pytest.fixture
def catalog(tmp_path, events):
    with closing(open_catalog(tmp_path, events=events)) as opened:
        yield opened


@contextlib.contextmanager
def one_group(catalog):
    """Keep the thread busy, so that the writes of the block all wait for it."""
    is_busy, go_on = threading.Event(), threading.Event()
    catalog.write(lambda tables: (is_busy.set(), go_on.wait()), sync=False)
    is_busy.wait()
    try:
        yield
    finally:
        go_on.set()


def add(name, digest="digest"):
    def change(tables):
        tables.notices.append(Notice("drive.created", Audience(), None, name))
        return tables.images.insert(ImageName(name, "", name, digest, 0)).id

    return change


def sql(statement):
    def change(tables):
        result = tables.connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None

    return change


def stored(catalog):
    return [each.id for each in catalog.read.images.all()]


def published(events):
    operator = Caller(project="", subject="", expires_at=0, operator=True)
    return events.take(events.follow(operator, after=0))


async def test_waiting_writes_share_a_commit_up_to_a_limit(catalog):
    statements = []
    await catalog.write(
        lambda t: t.connection.connection.driver_connection.set_trace_callback(statements.append)
    )
    names = [f"{number:03}" for number in range(MAX_GROUP + 1)]
    with one_group(catalog):
        statements.clear()
        writes = [catalog.write(add(name)) for name in names]
    assert await asyncio.gather(*writes) == stored(catalog) == names
    assert statements.count("COMMIT") == 3  # The first is that of the write that kept them waiting.


async def test_each_write_sees_those_before_it_and_keeps_its_own_effects(catalog):
    def count_and_release(tables):
        tables.released.append(tables.images.count())
        return tables.released

    with one_group(catalog):
        writes = [catalog.write(each) for each in (count_and_release, add("a"), count_and_release)]
    assert await asyncio.gather(*writes) == [[0], "a", [1]]


@pytest.mark.parametrize(
    ("wishes", "level"), [((False, False), NORMAL), ((False, True), FULL), ((True, False), FULL)]
)
async def test_a_group_is_synced_if_any_of_its_writes_asks(catalog, wishes, level):
    for _ in range(2):
        with one_group(catalog):
            writes = [catalog.write(sql("PRAGMA synchronous"), sync=each) for each in wishes]
        assert await asyncio.gather(*writes) == [level, level]
        assert await catalog.write(sql("PRAGMA synchronous")) == FULL


async def test_a_failing_write_leaves_nothing_and_fails_no_other(catalog, events):
    with one_group(catalog):
        first = catalog.write(add("a"))
        failing = catalog.write(lambda tables: (add("b")(tables), add("a")(tables)))
        last = catalog.write(add("c"))
    with pytest.raises(sa.exc.IntegrityError):
        await failing
    assert [await first, await last] == stored(catalog) == ["a", "c"]
    assert [event.notice.message for event in published(events)] == ["a", "c"]


async def test_a_failed_commit_is_blamed_on_its_cause_alone(catalog, events):
    # Only the commit checks a deferred key. The pragma works only outside a transaction.
    steps = ("COMMIT", "PRAGMA foreign_keys=ON", "BEGIN")
    await catalog.write(lambda tables: [sql(each)(tables) for each in steps])
    await catalog.write(sql("CREATE TABLE t (x REFERENCES images DEFERRABLE INITIALLY DEFERRED)"))
    with one_group(catalog):
        first = catalog.write(add("a"))
        failing = catalog.write(lambda t: (add("b")(t), sql("INSERT INTO t VALUES ('none')")(t)))
        last = catalog.write(add("c"))
    with pytest.raises(Exception, match="FOREIGN KEY"):
        await failing
    assert [await first, await last] == stored(catalog) == ["a", "c"]
    assert [event.notice.message for event in published(events)] == ["a", "c"]


async def test_a_write_that_finds_no_room_does_not_stop_a_delete(catalog):
    await catalog.write(add("old"))
    await catalog.write(sql("PRAGMA max_page_count=1"))  # SQLite raises it to the present size.
    with one_group(catalog):
        delete = catalog.write(lambda tables: tables.images.delete(id="old"))
        large = catalog.write(add("large", "x" * 1_000_000))
        small = catalog.write(add("small"))
    with pytest.raises(StorageFullError):
        await large
    await asyncio.gather(delete, small)
    assert stored(catalog) == ["small"]


async def test_an_event_names_the_request_of_its_own_write(catalog, events):
    async def request(name):
        with tracing(Trace(name, "route")):
            await catalog.write(add(name))

    with one_group(catalog):
        requests = asyncio.gather(request("a"), request("b"))
        await asyncio.sleep(0)
    await requests
    assert [(e.notice.message, e.request_id) for e in published(events)] == [("a", "a"), ("b", "b")]


async def test_closing_finishes_the_writes_that_wait(tmp_path):
    with closing(open_catalog(tmp_path)) as catalog, one_group(catalog):
        catalog.write(add(name := new_id("img")))
    with closing(open_catalog(tmp_path)) as reopened:
        assert stored(reopened) == [name]


async def test_a_failed_statement_shows_none_of_its_values(catalog):
    await catalog.write(add("a"))
    with pytest.raises(sa.exc.IntegrityError) as failure:
        await catalog.write(add("a", "the-secret"))
    assert "the-secret" not in str(failure.value)
