"""This module reads and writes the rows of a catalog table as records."""

import base64
import functools
import json
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import Page, PageRequest

R = TypeVar("R")
Condition = sa.ColumnElement[bool]


class Rows(Generic[R]):
    """Queries one table. Keyword arguments select the rows whose columns equal them."""

    def __init__(self, connection: sa.Connection, table: sa.Table, record: type[R]) -> None:
        self._connection = connection
        self._table = table
        self._record = record
        self.c = table.c
        # Building a statement costs more than running it, and these are on every hot path.
        self._insert = table.insert()
        self._update = table.update().where(table.c.id == sa.bindparam("row_id"))
        self._select = functools.cache(self._build_select)
        self._probe = functools.cache(self._build_probe)
        self._delete = functools.cache(self._build_delete)

    def first(self, **equal: object) -> R | None:
        found = self._records(self._select(*equal, limit=1), equal)
        return found[0] if found else None

    def one(self, **equal: object) -> R:
        """Return a row that another row names, and that therefore must exist."""
        (found,) = self._records(self._select(*equal, limit=1), equal)
        return found

    def all(self, *conditions: Condition, **equal: object) -> list[R]:
        """Return the matching rows, oldest first."""
        statement = self._select(*equal, limit=None)
        return self._records(statement.where(*conditions) if conditions else statement, equal)

    def exists(self, **equal: object) -> bool:
        """Say whether there is such a row, without the cost of its record."""
        return self._connection.execute(self._probe(*equal), equal).first() is not None

    def selected(self, statement: sa.Select[Any], **parameters: object) -> list[R]:
        """Run a statement that the caller has built once, as a hot path should."""
        return self._records(statement, parameters)

    def values(self, *columns: str, where: Condition | None = None) -> list[tuple[Any, ...]]:
        """Return the distinct values of some columns, without the cost of whole records."""
        statement = sa.select(*(self.c[name] for name in columns)).distinct()
        statement = statement if where is None else statement.where(where)
        return [tuple(row) for row in self._connection.execute(statement)]

    def count(self, *conditions: Condition, **equal: object) -> int:
        statement = sa.select(sa.func.count()).select_from(self._table).filter_by(**equal)
        return self._connection.execute(statement.where(*conditions)).scalar_one()

    def highest(self, column: str) -> Any:
        """Return the greatest value of an indexed column, or None if there are no rows."""
        return self._connection.execute(sa.select(sa.func.max(self.c[column]))).scalar()

    def page(self, request: PageRequest, *conditions: Condition, **equal: object) -> Page[R]:
        """Return one page. Its cursor is a place in the order, so other rows may come and go."""
        # A clock can step back, and a sequence cannot. Ids are in the order of that sequence.
        creation_order = "sequence" if "sequence" in self.c else "id"
        sort_by = creation_order if request.sort_by == "created_at" else request.sort_by
        column = self.c[sort_by]
        key = sa.func.coalesce(column, "") if column.nullable else column
        keys = (key,) if sort_by == "id" else (key, self.c.id)
        statement = self._table.select().filter_by(**equal).where(*conditions)
        if request.cursor:
            last_seen = _decode(request.cursor, sort_by)[-len(keys) :]
            place, after = sa.tuple_(*keys), sa.tuple_(*map(sa.literal, last_seen))
            statement = statement.where(place < after if request.descending else place > after)
        order = [each.desc() if request.descending else each for each in keys]
        found = self._records(statement.order_by(*order).limit(request.limit + 1), {})
        if len(found) <= request.limit:
            return Page(found, None)
        last: Any = found[request.limit - 1]
        value = getattr(last, sort_by)
        cursor = json.dumps([sort_by, "" if value is None else value, last.id]).encode()
        return Page(found[: request.limit], base64.urlsafe_b64encode(cursor).decode().rstrip("="))

    def starting_with(self, column: str, prefix: str | None) -> list[Condition]:
        """Return the conditions for a prefix. They avoid LIKE, which ignores case in SQLite."""
        return [sa.func.substr(self.c[column], 1, len(prefix)) == prefix] if prefix else []

    def insert(self, record: R) -> R:
        self._connection.execute(self._insert, {c.name: getattr(record, c.name) for c in self.c})
        return record

    def update(self, key: str, /, **changes: object) -> None:
        self._connection.execute(self._update, {**changes, "row_id": key})

    def delete(self, *conditions: Condition, **equal: object) -> None:
        statement = self._delete(*equal)
        self._connection.execute(statement.where(*conditions) if conditions else statement, equal)

    def _equal(self, names: Iterable[str]) -> list[Condition]:
        return [self.c[name] == sa.bindparam(name) for name in names]

    def _build_probe(self, *names: str) -> sa.Select[Any]:
        return sa.select(self.c.id).where(*self._equal(names)).limit(1)

    def _build_delete(self, *names: str) -> sa.Delete:
        return self._table.delete().where(*self._equal(names))

    def _build_select(self, *names: str, limit: int | None) -> sa.Select[Any]:
        statement = self._table.select().where(*self._equal(names))
        return statement.limit(limit) if limit else statement.order_by(self.c.id)

    def _records(self, statement: sa.Select[Any], parameters: dict[str, object]) -> list[R]:
        result = self._connection.execute(statement, parameters)
        return [self._record(**row) for row in result.mappings().all()]


def _decode(cursor: str, sort_by: str) -> tuple[int | str, str]:
    try:
        order, value, key = json.loads(base64.urlsafe_b64decode(cursor + "=="))
        fits = abs(value) < 2**63 if isinstance(value, int) else value.isascii()
        if order == sort_by and fits and key.isascii():
            return value, key
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise InvalidRequestError("cursor: pass the last page's pagination.next, with the same sortBy.")
