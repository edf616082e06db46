"""These column types turn a record's fields into text in the catalog, and encrypt some."""

import dataclasses
import json
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from pinfold.control.vault import Vault, WrongKeyError
from pinfold.model.records import SandboxConfig
from pinfold.model.services import Service

UNREADABLE_ARGV = ["(encrypted with a key that the server lacks)"]

_vaults: weakref.WeakKeyDictionary[sa.Dialect, Vault] = weakref.WeakKeyDictionary()
"""Each catalog's vault, keyed by dialect: the shared column types are passed nothing else."""


def encrypt_with(engine: sa.Engine, vault: Vault) -> None:
    """Set the vault that encrypts and decrypts the columns of `engine`."""
    _vaults[engine.dialect] = vault


class Json(sa.TypeDecorator[Any]):
    """Stores a value as ASCII JSON, which can also hold a file name that is not UTF-8."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, shape: Any = None) -> None:
        super().__init__()
        self.shape = shape
        self._adapter: TypeAdapter[Any] = TypeAdapter(shape or Any)

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(self._dump(value, dialect))

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else self._load(json.loads(value), dialect)

    def _dump(self, value: Any, dialect: sa.Dialect) -> Any:
        return self._adapter.dump_python(value)

    def _load(self, stored: Any, dialect: sa.Dialect) -> Any:
        return self._adapter.validate_python(stored)


class Arguments(Json):
    """Stores a command line encrypted. If the key is missing, it reads back as a placeholder."""

    cache_ok = True

    def _dump(self, value: Any, dialect: sa.Dialect) -> Any:
        return _vaults[dialect].seal(json.dumps(value))

    def _load(self, stored: Any, dialect: sa.Dialect) -> Any:
        try:
            return json.loads(_vaults[dialect].open(stored))
        except WrongKeyError:
            return list(UNREADABLE_ARGV)


class Variables(Json):
    """Stores an environment, encrypted unless it is empty."""

    cache_ok = True

    def _dump(self, value: Any, dialect: sa.Dialect) -> Any:
        return _seal_variables(value, _vaults[dialect])

    def _load(self, stored: Any, dialect: sa.Dialect) -> Any:
        return _open_variables(stored, _vaults[dialect])


class Config(Json):
    """Stores a sandbox's settings. Only variables and services' command lines are encrypted.

    SQL looks into the others.
    """

    cache_ok = True

    def __init__(self) -> None:
        super().__init__(SandboxConfig)

    def _dump(self, value: Any, dialect: sa.Dialect) -> Any:
        stored = self._adapter.dump_python(value, exclude={"env", "services"})
        if value.services:
            stored["services"] = [_seal_service(each, _vaults[dialect]) for each in value.services]
        return stored | {"env": _seal_variables(value.env, _vaults[dialect])}

    def _load(self, stored: Any, dialect: sa.Dialect) -> Any:
        env = _open_variables(stored.pop("env"), _vaults[dialect])
        services = tuple(_open_service(s, _vaults[dialect]) for s in stored.pop("services", ()))
        if services or isinstance(env, _LockedVariables):
            config = self._adapter.validate_python(stored)
            return dataclasses.replace(config, env=env, services=services)
        return self._adapter.validate_python(stored | {"env": env})


@dataclasses.dataclass(frozen=True)
class _LockedVariables(Mapping[str, str]):
    """Holds variables that cannot be decrypted. Reading them raises, but saving loses nothing.

    Failing when the row is read would make its sandbox impossible to list, stop or copy files from.
    """

    sealed: str

    def __getitem__(self, name: str) -> str:
        raise self._error()

    def __iter__(self) -> Iterator[str]:
        raise self._error()

    def __len__(self) -> int:
        raise self._error()

    def _error(self) -> WrongKeyError:
        return WrongKeyError("The sandbox's variables")


def _seal_variables(variables: Mapping[str, str], vault: Vault) -> Any:
    if isinstance(variables, _LockedVariables):
        return variables.sealed
    return vault.seal(json.dumps(variables)) if variables else {}


def _open_variables(stored: Any, vault: Vault) -> Any:
    try:
        return json.loads(vault.open(stored)) if stored else {}
    except WrongKeyError:
        return _LockedVariables(stored)


def _seal_service(service: Service, vault: Vault) -> dict[str, Any]:
    """Return a service's fields, with its command line and its variables encrypted together."""
    stored = {each.name: getattr(service, each.name) for each in dataclasses.fields(service)}
    argv, env = stored.pop("argv"), stored.pop("env")
    is_locked = isinstance(env, _LockedVariables)
    return stored | {"sealed": env.sealed if is_locked else vault.seal(json.dumps([argv, env]))}


def _open_service(stored: dict[str, Any], vault: Vault) -> Service:
    sealed = stored.pop("sealed")
    try:
        argv, env = json.loads(vault.open(sealed))
    except WrongKeyError:
        argv, env = UNREADABLE_ARGV, _LockedVariables(sealed)
    return Service(argv=tuple(argv), env=env, **stored)
