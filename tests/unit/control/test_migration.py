"""From catalog format 1, row by row. tests/upgrade does the same with a real release's home."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from pinfold.control.catalog.migrate import MIGRATIONS
from pinfold.control.settings import Settings
from pinfold.model.records import NEVER, new_id, sequence_of
from pinfold.model.units import DAY_MS, HOUR_MS, MINUTE_MS, now_ms
from tests.support.catalogs import files_holding, open_catalog

MONTH_MS = 30 * DAY_MS
SECRET = "hunter2-hunter2"
ENV = {"TOKEN": SECRET, "ODD": 'é "\\ \udcff'}
RESOURCES = {"vcpus": 1, "memory_mib": 64, "processes": 9, "disk_bytes": 9}


class FormatOne:
    """A catalog as its release wrote it, on a build of SQLite that leaves deleted rows in place."""

    def __init__(self, home):
        self.path = home / "catalog/catalog.db"
        self.path.parent.mkdir(parents=True)
        config = Config()
        config.set_main_option("script_location", str(MIGRATIONS))
        with sa.create_engine(f"sqlite:///{self.path}", poolclass=sa.NullPool).begin() as made:
            config.attributes["connection"] = made
            command.upgrade(config, "1")
        self.database = sqlite3.connect(self.path, isolation_level=None)
        self.database.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA secure_delete=OFF; PRAGMA synchronous=OFF"
        )

    def add(self, table, **given):
        """Return the new row's id. A required column that is not given gets a blank."""
        columns = self.database.execute(f"PRAGMA table_info({table})")
        row = {name: 0 if kind == "BIGINT" else "0" for _, name, kind, must, *_ in columns if must}
        row["id"] = new_id("row")
        for name, value in given.items():
            row[name] = json.dumps(value) if isinstance(value, dict | list | bool) else value
        marks = ", ".join("?" * len(row))
        names = ", ".join(f'"{name}"' for name in row)
        self.database.execute(f"INSERT INTO {table} ({names}) VALUES ({marks})", [*row.values()])
        return row["id"]

    def sandbox(self, **config):
        usual = {"resources": RESOURCES, "region": "r", "network": {"mode": "deny-all"}, "env": {}}
        config = usual | {"timeout_ms": 5 * MINUTE_MS} | config
        authority = {"certificate": "", "sealed_key": ""}
        return self.add("sandboxes", name=new_id("name"), config=config, authority=authority)

    def session(self, sandbox_id, **given):
        usual = {"resources": RESOURCES, "network": {"mode": "deny-all"}, "env": {}}
        return self.add("sessions", sandbox_id=sandbox_id, **usual | given)

    def snapshot(self, **given):
        usual = {"method": "automatic", "volume": "v", "expiration_ms": MONTH_MS}
        return self.add("snapshots", **usual | given)


@pytest.fixture
def old(tmp_path):
    with closing((made := FormatOne(tmp_path)).database):
        yield made


@pytest.fixture
def crashed(tmp_path):
    """A home with the secret in rows, in free pages and in the log, as a killed server left it."""
    with closing((old := FormatOne(tmp_path / "served")).database):
        for number in range(2):
            box = old.sandbox(env=ENV, tags={"n": str(number)})
            old.session(box, env=ENV, volume="v")
            old.add("commands", sandbox_id=box, argv=["echo", SECRET, "\udcff"])
            gone = old.add("commands", argv=[SECRET * 20_000])
            old.database.execute("DELETE FROM commands WHERE id = ?", [gone])
            if not number:
                old.database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        home = shutil.copytree(tmp_path / "served", tmp_path / "crashed")
    assert files_holding(SECRET, home) == ["catalog/catalog.db", "catalog/catalog.db-wal"]
    return home


def assert_encrypted_and_whole(home):
    with closing(open_catalog(home)) as catalog:
        assert files_holding(SECRET, home) == []
        read = catalog.read
        assert [each.config.env for each in read.sandboxes.all()] == [ENV] * 2
        assert [each.env for each in read.sessions.all()] == [ENV] * 2
        assert [each.argv for each in read.commands.all()] == [["echo", SECRET, "\udcff"]] * 2


def test_old_variables_and_arguments_are_encrypted_and_leave_no_trace(crashed):
    assert_encrypted_and_whole(crashed)
    with closing(sqlite3.connect(crashed / "catalog/before-upgrade-1.db")) as copy:
        configs = [json.loads(text) for (text,) in copy.execute("SELECT config FROM sandboxes")]
        assert [(each["env"], each["tags"]["n"]) for each in configs] == [({}, "0"), ({}, "1")]
        assert copy.execute("SELECT * FROM alembic_version").fetchall() == [("1",)]


def _upgrade_until(home, last):
    """Die at the start of that one of the statements that divide the work."""
    connect, count = sqlite3.connect, itertools.count()

    def watch(statement):
        divides = statement.startswith(("COMMIT", "VACUUM", " VACUUM", "PRAGMA user", "PRAGMA wal"))
        if (divides or "SET argv" in statement) and next(count) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    def watched(*arguments, **options):
        (connection := connect(*arguments, **options)).set_trace_callback(watch)
        return connection

    sqlite3.connect = sqlite3.dbapi2.connect = watched
    open_catalog(home)


def test_an_upgrade_that_is_killed_anywhere_is_finished_by_the_next_start(crashed, tmp_path):
    for step in itertools.count():
        home = shutil.copytree(crashed, tmp_path / f"killed-{step}")
        context = multiprocessing.get_context("fork")
        (child := context.Process(target=_upgrade_until, args=(home, step))).start()
        child.join()
        assert_encrypted_and_whole(home)
        if child.exitcode != -signal.SIGKILL:
            break
    assert (child.exitcode, step >= 8) == (0, True)


@pytest.mark.parametrize(
    ("setting", "expiry"),
    [(None, NEVER), ("never", NEVER), ("7d", MONTH_MS), ("30d", MONTH_MS), ("90d", 90 * DAY_MS)],
)
def test_the_default_expiry_goes_unless_the_operator_wants_one(old, tmp_path, setting, expiry):
    box = old.sandbox()
    saved, taken = old.snapshot(sandbox_id=box), old.snapshot(sandbox_id=box, method="manual")
    asked = {
        old.snapshot(sandbox_id=box, expiration_ms=DAY_MS): DAY_MS,
        old.snapshot(sandbox_id=old.sandbox(snapshot_expiration_ms=MONTH_MS)): MONTH_MS,
    }
    settings = Settings.model_validate({"retention": {"snapshots": setting} if setting else {}})
    with closing(open_catalog(tmp_path, settings)) as catalog:
        found = catalog.read.snapshots.all()
    assert {each.id: each.expiration_ms for each in found} == {saved: expiry, taken: expiry} | asked
    assert [each.id for each in found if each.disposable] == [saved] * (expiry == NEVER)


def test_a_snapshot_that_was_overdue_starts_its_days_anew(old, tmp_path):
    now = now_ms()
    old.snapshot(last_used_at=now - 31 * DAY_MS)
    old.snapshot(last_used_at=now - DAY_MS)
    with closing(open_catalog(tmp_path)) as catalog:
        overdue, recent = catalog.read.snapshots.all()
    assert (overdue.last_used_at >= now, recent.last_used_at) == (True, now - DAY_MS)


@pytest.mark.parametrize(
    ("settings", "default_ms"),
    [
        ({}, 5 * MINUTE_MS),
        ({"defaults": {"timeout": "1h"}}, HOUR_MS),
        ({"limits": {"timeout": "1m"}}, MINUTE_MS),
    ],
)
def test_a_timeout_is_the_default_if_it_equals_this_homes(old, tmp_path, settings, default_ms):
    for timeout_ms in (MINUTE_MS, 5 * MINUTE_MS, HOUR_MS):
        old.session(old.sandbox(timeout_ms=timeout_ms), timeout_ms=timeout_ms, volume="v")
    with closing(open_catalog(tmp_path, Settings.model_validate(settings))) as catalog:
        configs = [each.config for each in catalog.read.sandboxes.all()]
        for found in (configs, catalog.read.sessions.all()):
            assert [each.timeout_ms for each in found if each.timeout_is_default] == [default_ms]


@pytest.mark.parametrize("table", ["commands", "snapshots", "tokens", "sessions"])
def test_ids_go_on_from_the_stored_ones_when_the_clock_is_behind(old, tmp_path, monkeypatch, table):
    monkeypatch.setattr("pinfold.model.sequence._latest", 0)
    ahead_ms = now_ms() + HOUR_MS
    if table == "sessions":
        old.session("box", created_at=ahead_ms)
    else:
        old.add(table, id=f"row_{ahead_ms * 1000:013x}{'f' * 16}")
    open_catalog(tmp_path).close()
    assert sequence_of(new_id("row")) > ahead_ms * 1000


def test_each_snapshot_learns_its_oldest_ancestor(old, tmp_path):
    first, alone = old.snapshot(volume=None), old.snapshot()
    expected = {first: first, alone: alone}
    for root in (first, "forgotten"):
        for _ in range(2):
            child = old.snapshot(parent_id=root)
            grandchild = old.snapshot(parent_id=child)
            expected |= dict.fromkeys((child, grandchild, old.snapshot(parent_id=grandchild)), root)
    with closing(open_catalog(tmp_path)) as catalog:
        assert dict(catalog.read.snapshots.values("id", "root_id")) == expected
