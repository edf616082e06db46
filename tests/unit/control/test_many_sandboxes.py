"""What a catalog of many sandboxes costs, in SQLite's own steps rather than in time."""

import dataclasses
from contextlib import closing

import pytest

from pinfold.control.catalog.search import search_sandboxes
from pinfold.control.commands.history import CommandHistory
from pinfold.control.sandboxes.configuration import default_config
from pinfold.control.settings import Settings
from pinfold.model.records import Authority, Command, PageRequest, Sandbox
from tests.support.catalogs import open_catalog

pytestmark = pytest.mark.anyio

CONFIG = default_config(Settings())


def sandbox(name, *, project="p", **tags):
    config = dataclasses.replace(CONFIG, tags=tags)
    rest = Authority("", ""), "tiny", "digest", "/", "stopped", "session", 0, 0, 0
    return Sandbox(f"{project}-{name}", project, name, config, *rest)


def add(catalog, sandboxes):
    return catalog.write(lambda t: [t.sandboxes.insert(each) for each in sandboxes], sync=False)


def search(catalog, prefix=None, **tags):
    found = search_sandboxes(catalog.read, "p", PageRequest(3), prefix, list(tags.items()))
    return [each.id for each in found.items]


def steps(catalog, **query):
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
