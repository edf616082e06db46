import sqlite3
import time
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from pinfold.control.catalog import schema
from pinfold.model.errors import UnavailableError
from pinfold.model.records import ImageName, Mount
from tests.support.catalogs import open_catalog


def test_the_migrations_build_todays_schema(tmp_path):
    with closing(open_catalog(tmp_path)) as catalog:
        context = MigrationContext.configure(catalog.read.connection)
        assert compare_metadata(context, schema.metadata) == []


def test_a_newer_format_is_refused_untouched(tmp_path):
    open_catalog(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "catalog/catalog.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(UnavailableError, match=r"format 999.*Upgrade"):
        open_catalog(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "catalog").mkdir()
    (tmp_path / "catalog/catalog.db").write_bytes(b"junk" * 2000)
    with pytest.raises(UnavailableError, match=r"catalog\.db"):
        open_catalog(tmp_path)


@pytest.mark.anyio
async def test_a_second_lease_fails_and_takes_its_transaction_with_it(tmp_path):
    def lease(tables, key):
        tables.images.insert(ImageName(key, "", key, "digest", 0))
        tables.mounts.insert(Mount(key, key, "box", "drive", "/d", "volume", lease="drive"))

    with closing(open_catalog(tmp_path)) as catalog:
        await catalog.write(lambda tables: lease(tables, "first"))
        with pytest.raises(Exception, match="UNIQUE"):
            await catalog.write(lambda tables: lease(tables, "second"))
        assert [each.id for each in catalog.read.images.all()] == ["first"]


@pytest.mark.anyio
async def test_settling_waits_for_a_write_whose_caller_was_cancelled(tmp_path):
    def slowly(tables):
        time.sleep(0.1)
        tables.images.insert(ImageName("late", "", "late", "digest", 0))

    with closing(open_catalog(tmp_path)) as catalog:
        catalog.write(slowly).cancel()
        await catalog.settle()
        assert catalog.read.images.first(id="late")
