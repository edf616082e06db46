"""What a catalog of many sandboxes costs, in SQLite's own steps rather than in time."""

import dataclasses
from contextlib import closing

import pytest

from pinfold.control.catalog.search import (
    SandboxFilter,
    SnapshotFilter,
    search_sandboxes,
    search_snapshots,
    with_files,
)
from pinfold.control.commands.history import CommandHistory
from pinfold.control.sandboxes.configuration import default_config
from pinfold.control.settings import Settings
from pinfold.control.storage.snapshots import root_of
from pinfold.model.records import Authority, Command, PageRequest, Sandbox, Snapshot
from tests.support.catalogs import open_catalog

pytestmark = pytest.mark.anyio

CONFIG = default_config(Settings())


def sandbox(name, *, project="p", **tags):
    config = dataclasses.replace(CONFIG, tags=tags)
    rest = Authority("", ""), "tiny", "digest", "/", "stopped", "session", 0, 0, 0
    return Sandbox(f"{project}-{name}", project, name, config, *rest)


def add(catalog, sandboxes):
    return catalog.write(lambda t: [t.sandboxes.insert(each) for each in sandboxes], sync=False)


def snapshot(name, parent=None, root=None, *, project="p", volume="volume"):
    rest = root or parent or name, "manual", "region", "tiny", "digest", volume, 0, 0, 0, 0, 0
    return Snapshot(name, project, None, f"of-{name}", "session", parent, *rest)


def search_among_snapshots(catalog, **wanted):
    found = search_snapshots(catalog.read, "p", PageRequest(9), SnapshotFilter(**wanted))
    return [each.id for each in found.items]


def search(catalog, prefix="", snapshot_ids=(), **tags):
    wanted = SandboxFilter(prefix, tuple(tags.items()), snapshot_ids)
    found = search_sandboxes(catalog.read, "p", PageRequest(3), wanted)
    return [each.id for each in found.items]


def steps(catalog, search=search, **query):
    taken, driver = [], catalog.read.connection.connection.driver_connection
    driver.set_progress_handler(lambda: taken.append(1), 10)
    search(catalog, **query)
    return len(taken)


@pytest.fixture
def catalog(tmp_path):
    with closing(open_catalog(tmp_path)) as opened:
        yield opened


async def test_a_search_costs_no_more_among_more_sandboxes(catalog):
    def crowd(numbers):
        return [sandbox(f"many-{9999 - n}", kind="many") for n in numbers]

    await add(catalog, [sandbox("rare", kind="rare"), *crowd(range(600))])
    await add(catalog, [sandbox(name, project="q", kind=name) for name in ("rare", "many")])
    queries = [{"prefix": "ra"}, {"kind": "rare"}, {"prefix": "ma"}, {"kind": "many"}]
    before = [steps(catalog, **query) for query in queries]
    await add(catalog, crowd(range(600, 2400)))
    for query, earlier in zip(queries, before, strict=True):
        assert steps(catalog, **query) < 1.3 * earlier, query
    newest = ["p-many-9999", "p-many-9998", "p-many-9997"]
    assert [search(catalog, **query) for query in queries] == [["p-rare"]] * 2 + [newest] * 2
    assert search(catalog, "ma", kind="rare") == search(catalog, "ra", kind="many") == []


async def test_who_resumes_from_a_snapshot_costs_no_more_among_more_sandboxes(catalog):
    def resuming(name, snapshot_id, project="p"):
        return dataclasses.replace(sandbox(name, project=project), snapshot_id=snapshot_id)

    await add(catalog, [resuming("a", "one"), resuming("b", "two"), resuming("c", "one", "q")])
    before = steps(catalog, snapshot_ids=("one", "two"))
    await add(catalog, [resuming(f"other-{n}", f"other-{n}") for n in range(600)])
    assert steps(catalog, snapshot_ids=("one", "two")) < 1.3 * before
    assert search(catalog, snapshot_ids=("one", "two")) == ["p-b", "p-a"]


async def test_a_search_of_snapshots_costs_no_more_among_more(catalog):
    def add_all(snapshots):
        return catalog.write(lambda t: [t.snapshots.insert(each) for each in snapshots])

    family = [
        snapshot("a", "forgotten"),
        snapshot("b", "forgotten", volume=None),
        snapshot("c", "b", "forgotten"),
    ]
    await add_all([*family, snapshot("d", "c", "forgotten", project="q"), snapshot("e")])
    expected = [
        ({"family_of": "a"}, ["c", "b", "a"]),
        ({"family_of": "c", "is_deleted": False}, ["c", "a"]),
        ({"family_of": "e"}, ["e"]),
        ({"family_of": "d"}, []),
        ({"sandbox_name": "of-b", "is_deleted": True}, ["b"]),
        ({"sandbox_name": "of-b", "is_deleted": False}, []),
    ]
    before = [steps(catalog, search_among_snapshots, **query) for query, _ in expected]
    await add_all([snapshot(f"other-{n}") for n in range(600)])
    for (query, found), earlier in zip(expected, before, strict=True):
        assert search_among_snapshots(catalog, **query) == found
        assert steps(catalog, search_among_snapshots, **query) <= 1.3 * earlier + 2, query


async def test_a_page_of_a_family_costs_no_more_in_a_larger_one(catalog):
    def add_line(numbers):
        line = [snapshot(f"n{n:04}", f"n{n - 1:04}", "first") for n in numbers]
        others = [snapshot(f"n{n:04}-other") for n in numbers]
        return catalog.write(lambda t: [t.snapshots.insert(each) for each in line + others])

    def read_pages(catalog):
        wanted, cursor, found = SnapshotFilter(family_of="n0010"), None, []
        for _ in range(3):
            page = search_snapshots(catalog.read, "p", PageRequest(5, cursor), wanted)
            cursor, found = page.next, found + [each.id for each in page.items]
        return found

    await add_line(range(20))
    before = steps(catalog, read_pages)
    await add_line(range(20, 600))
    assert steps(catalog, read_pages) <= 1.3 * before
    assert read_pages(catalog) == [f"n{n:04}" for n in range(599, 584, -1)]


async def test_a_child_of_a_forgotten_snapshot_joins_its_siblings(catalog):
    await catalog.write(lambda t: t.snapshots.insert(snapshot("c", "forgotten", "a")))
    parents = None, "c", "forgotten", "forgotten without children"
    assert [root_of(catalog.read, each) for each in parents] == [None, "a", "a", parents[-1]]


async def test_finding_what_has_files_costs_no_more_with_more_history(catalog):
    def find(catalog):
        return [each.id for each in with_files(catalog.read.snapshots)]

    await catalog.write(lambda t: [t.snapshots.insert(snapshot(name)) for name in "ba"])
    before = steps(catalog, find)
    history = [snapshot(f"deleted-{n}", volume=None) for n in range(600)]
    await catalog.write(lambda t: [t.snapshots.insert(each) for each in history])
    assert steps(catalog, find) < 1.3 * before
    assert find(catalog) == ["a", "b"]


async def test_the_index_of_tags_follows_changes_and_deletions(catalog):
    await add(catalog, [sandbox("a", kind="old")])
    config = sandbox("a", kind="new").config
    await catalog.write(lambda tables: tables.sandboxes.update("p-a", config=config))
    assert (search(catalog, kind="old"), search(catalog, kind="new")) == ([], ["p-a"])
    await catalog.write(lambda tables: tables.sandboxes.delete(id="p-a"))
    assert catalog.read.connection.exec_driver_sql("SELECT * FROM sandbox_tags").all() == []


async def test_the_sweep_keeps_just_the_output_that_is_named(catalog, tmp_path):
    history = CommandHistory(catalog, output := tmp_path / "output", sizes=None)
    await add(catalog, [sandbox("a"), sandbox("b")])
    await history.save_start(Command("named", "p-a", "session", ["true"], "/", 0))
    for spool in ("p-a/named", "p-a/unnamed", "p-b/unnamed", *(f"{n}/gone" for n in range(250))):
        (output / spool).mkdir(parents=True)
    await history.sweep()
    left = sorted(str(path.relative_to(output)) for path in output.rglob("*"))
    assert left == ["p-a", "p-a/named", "p-b"]
