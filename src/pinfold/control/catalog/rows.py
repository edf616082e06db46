"""This module reads and writes the rows of a catalog table as records."""

import base64
import functools
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

import sqlalchemy as sa

from pinfold.control.catalog.statements import Prepared
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import Page, PageRequest

R = TypeVar("R")
Condition = sa.ColumnElement[bool]
_Filter = Literal["first", "all", "exists", "count", "delete"]
_KEPT_QUERIES = 32


class Rows(Generic[R]):
    """Queries one table. Keyword arguments select the rows whose columns equal them."""

    def __init__(self, connection: sa.Connection, table: sa.Table, record: type[R]) -> None:
        self._connection = connection
        self._table = table
        self._record = record
        self.c = table.c
        # Python matches interned keywords by identity, and others by comparing their text.
        self._names = tuple(sys.intern(str(column.name)) for column in table.c)
        # Building a statement costs more than running it, so each form of one is prepared once.
        self._prepared = functools.cache(self._prepare)
        self._prepared_update = functools.cache(self._prepare_update)
        self._prepared_query = functools.lru_cache(_KEPT_QUERIES)(
            functools.partial(Prepared, connection)
        )

    def first(self, **equal: object) -> R | None:
        found = self._prepared("first", *equal).run(equal)
        return self._as_record(found[0]) if found else None

    def one(self, **equal: object) -> R:
        """Return a row that another row names, and that therefore must exist."""
        (found,) = self._prepared("first", *equal).run(equal)
        return self._as_record(found)

    def all(self, *conditions: Condition, **equal: object) -> list[R]:
        """Return the matching rows, oldest first."""
        return [self._as_record(row) for row in self._run("all", conditions, equal)]

    def exists(self, **equal: object) -> bool:
        """Say whether there is such a row, without the cost of its record."""
        return bool(self._prepared("exists", *equal).run(equal))

    def selected(self, statement: sa.Select[Any], **parameters: object) -> list[R]:
        """Return the records that a statement selects. See `query`."""
        return [self._as_record(row) for row in self.query(statement, **parameters)]

    def query(self, statement: sa.Select[Any], **parameters: object) -> list[list[Any]]:
        """Run a statement that the caller has built once, as a hot path should. See `Prepared`."""
        return self._prepared_query(statement).run(parameters)

    def values(self, *columns: str, where: Condition | None = None) -> list[tuple[Any, ...]]:
        """Return the distinct values of some columns, without the cost of whole records."""
        statement = sa.select(*(self.c[name] for name in columns)).distinct()
        statement = statement if where is None else statement.where(where)
        return [tuple(row) for row in self._connection.execute(statement)]

    def count(self, *conditions: Condition, **equal: object) -> int:
        return int(self._run("count", conditions, equal)[0][0])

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
        rows = self._connection.execute(statement.order_by(*order).limit(request.limit + 1))
        found = [self._as_record(row) for row in rows]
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
        self._prepared("insert").run({name: getattr(record, name) for name in self._names})
        return record

    def update(self, key: str, /, **changes: object) -> None:
        self._prepared_update(("id",), *changes).run({**changes, "where_id": key})

    def update_where(self, equal: Mapping[str, object], /, **changes: object) -> None:
        keys = {f"where_{name}": value for name, value in equal.items()}
        self._prepared_update(tuple(equal), *changes).run(changes | keys)

    def delete(self, *conditions: Condition, **equal: object) -> None:
        self._run("delete", conditions, equal)

    def _run(
        self, form: _Filter, conditions: Sequence[Condition], equal: Mapping[str, object]
    ) -> Sequence[Sequence[Any]]:
        if not conditions:
            return self._prepared(form, *equal).run(equal)
        result = self._connection.execute(self._filter(form, equal).where(*conditions), equal)
        return result.all() if result.returns_rows else ()

    def _prepare(self, form: _Filter | Literal["insert"], *names: str) -> Prepared:
        if form == "insert":
            return Prepared(self._connection, self._table.insert())
        return Prepared(self._connection, self._filter(form, names))

    def _prepare_update(self, keys: tuple[str, ...], *names: str) -> Prepared:
        equal = [self.c[key] == sa.bindparam(f"where_{key}") for key in keys]
        return Prepared(self._connection, self._table.update().where(*equal), names)

    def _filter(self, form: _Filter, names: Iterable[str]) -> sa.Select[Any] | sa.Delete:
        """Build a statement on the rows whose columns `names` equal parameters of those names."""
        equal = [self.c[name] == sa.bindparam(name) for name in names]
        match form:
            case "first":
                return self._table.select().where(*equal).limit(1)
            case "all":
                return self._table.select().where(*equal).order_by(self.c.id)
            case "exists":
                return sa.select(self.c.id).where(*equal).limit(1)
            case "count":
                return sa.select(sa.func.count()).select_from(self._table).where(*equal)
            case "delete":
                return self._table.delete().where(*equal)

    def _as_record(self, row: Sequence[Any]) -> R:
        return self._record(**dict(zip(self._names, row, strict=True)))


def _decode(cursor: str, sort_by: str) -> tuple[int | str, str]:
    try:
        order, value, key = json.loads(base64.urlsafe_b64decode(cursor + "=="))
        fits = abs(value) < 2**63 if isinstance(value, int) else value.isascii()
        if order == sort_by and fits and key.isascii():
            return value, key
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise InvalidRequestError("cursor: pass the last page's pagination.next, with the same sortBy.")
