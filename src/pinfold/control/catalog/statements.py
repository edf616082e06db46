"""This module runs statements that SQLAlchemy has compiled once, directly on the driver.

SQLAlchemy's own `execute` costs several times what SQLite then does. It remains the way to run a
statement that is built for one call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler

Converters = list[tuple[int, Callable[[Any], Any]]]
"""The positions of the values that their types must convert, each with the function for that."""


class Prepared:
    """A prepared statement takes its `bindparam`s by name. None of them may be a list."""

    def __init__(
        self,
        connection: sa.Connection,
        statement: sa.Select[Any] | sa.Insert | sa.Update | sa.Delete,
        columns: Sequence[str] | None = None,
    ) -> None:
        """Compile `statement`. An update sets `columns`, each to the parameter of its name."""
        self._dialect = dialect = connection.dialect
        self._driver = connection.connection.dbapi_connection
        compiled = statement.compile(dialect=dialect, column_keys=columns)
        assert isinstance(compiled, SQLCompiler)
        assert compiled.positiontup is not None
        self._sql = compiled.string
        self._names = compiled.positiontup
        binds = {name: compiled.binds[name] for name in self._names}
        self._constants = {name: each.value for name, each in binds.items() if not each.required}
        self._encoders: Converters = [
            (place, encode)
            for place, name in enumerate(self._names)
            if (encode := binds[name].type.dialect_impl(dialect).bind_processor(dialect))
        ]
        self._decoders: Converters = [
            (place, decode)
            for place, column in enumerate(statement.exported_columns)
            if (decode := column.type.dialect_impl(dialect).result_processor(dialect, None))
        ]

    def run(self, parameters: Mapping[str, object]) -> list[list[Any]]:
        """Run the statement and return its rows. It fails with SQLAlchemy's errors."""
        assert self._driver
        given = {**self._constants, **parameters}
        values = _converted([given[name] for name in self._names], self._encoders)
        failure = self._dialect.loaded_dbapi.Error
        try:
            cursor = self._driver.cursor()
            cursor.execute(self._sql, values)
            rows = cursor.fetchall() if cursor.description else ()
        except failure as error:
            # The parameters are left out: they hold environments, and errors reach the log.
            raise sa.exc.DBAPIError.instance(self._sql, None, error, failure) from error
        return [_converted(list(row), self._decoders) for row in rows]


def _converted(values: list[Any], converters: Converters) -> list[Any]:
    for place, convert in converters:
        values[place] = convert(values[place])
    return values
