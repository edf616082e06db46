"""Every setting, with its type and its default."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pinfold.control.settings import oidc_rules
from pinfold.control.settings.values import (
    Count,
    CountQuota,
    Duration,
    Expiration,
    File,
    Host,
    Interval,
    Origin,
    Port,
    Project,
    Ranges,
    Size,
    SizeQuota,
    Wildcard,
    checked,
    such_that,
    whole,
)
from pinfold.host.network.patterns import normalise_cidr, normalise_exception, parse_resolver
from pinfold.model.engines import EngineName
from pinfold.model.records import NEVER
from pinfold.model.storage import DriverSetting
from pinfold.model.units import DAY_MS, GIB, HOUR_MS, MIB, MINUTE_MS, SECOND_MS, TIB

FORMAT = 1
DEFAULT_PORT = 7466


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Server(_Section):
    host: Host = "127.0.0.1"
    port: Annotated[int, whole(0, 65535)] = DEFAULT_PORT
    allow_plain_http: bool = False
    public_url: Origin | None = None
    trusted_proxies: Ranges = ()

    @property
    def is_loopback(self) -> bool:
        return oidc_rules.is_loopback(self.host)


class Certified(_Section):
    """A listener that speaks TLS if it has these."""

    certificate: File | None = None
    key: File | None = None

    @model_validator(mode="after")
    def _has_both_or_neither(self) -> Self:
        if bool(self.certificate) != bool(self.key):
            raise ValueError("set both certificate and key. They may name the same file")
        return self


class Tls(Certified):
    host: Host = "0.0.0.0"
    port: Port = 443

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.model_fields_set and not (self.certificate or self.key):
            raise ValueError("nothing listens there until you set certificate and key")
        return self


class Defaults(_Section):
    timeout: Duration = 5 * MINUTE_MS
    vcpus: Count = 2
    processes: Count = 4096
    disk: Size = 32 * GIB
    drive_size: Size = TIB


class Limits(_Section):
    timeout: Duration = 24 * HOUR_MS
    vcpus: Count = 32
    memory: Size = 64 * GIB
    processes: Count = 16384
    disk: Size = TIB
    drive_size: Size = 16 * TIB
    sessions: Count = 1000
    upload: Size = 32 * GIB
    image: Size = 32 * GIB


class Capacity(_Section):
    memory: Annotated[Size, such_that(lambda n: n >= 64 * MIB, 'at least "64M"')] | None = None
    reserve: Size | None = None
    processes: Annotated[int, whole(64, 1_000_000)] | None = None
    wait: Annotated[Interval, such_that(lambda n: n <= MINUTE_MS, 'at most "1m"')] = 5 * SECOND_MS


class Quota(_Section):
    """None is no limit."""

    sessions: CountQuota = None
    vcpus: CountQuota = None
    memory: SizeQuota = None
    sandboxes: CountQuota = None
    drives: CountQuota = 10_000
    storage: SizeQuota = None


class Quotas(Quota):
    projects: dict[Project, Quota] = {}

    def of(self, project: str, key: str) -> tuple[int | None, str]:
        """A quota, and the setting that it comes from."""
        own = self.projects.get(project)
        if own and key in own.model_fields_set:
            return getattr(own, key), f"quotas.projects.{table_name(project)}.{key}"
        return getattr(self, key), f"quotas.{key}"


class Retention(_Section):
    snapshots: Expiration = NEVER
    superseded_snapshots: CountQuota = 2
    superseded_snapshot_age: Expiration = 30 * DAY_MS
    drive_versions: Count = 20
    unresumable_sandboxes: Expiration = 14 * DAY_MS
    history: Expiration = 90 * DAY_MS


class Pool(_Section):
    most: Annotated[int, whole(0, 10_000)] = 128
    spare: Annotated[int, whole(0, 10_000)] = 2
    microvms: Annotated[int, whole(0, 10_000)] = 2
    window: Duration = 10 * MINUTE_MS


class Storage(_Section):
    driver: DriverSetting = "auto"
    reserve: Size = 2 * GIB


class Images(_Section):
    cache: Path = Path("/var/cache/pinfold")
    insecure_registries: tuple[str, ...] = ()


class Network(_Section):
    default_policy: Literal["allow-all", "deny-all"] = "allow-all"
    exceptions: tuple[Annotated[str, checked(normalise_exception)], ...] = ()
    guarded: tuple[Annotated[str, checked(normalise_cidr)], ...] = ()
    resolvers: tuple[Annotated[str, checked(parse_resolver)], ...] = ()
    proxy_resolves: bool = False


class Previews(Certified):
    url: Wildcard | None = None
    host: Host = "127.0.0.1"
    port: Port | None = None

    @model_validator(mode="after")
    def _says_https_if_it_speaks_it(self) -> Self:
        if self.certificate and not (self.url or "").startswith("https:"):
            raise ValueError('a certificate needs a url like "https://*.previews.example.com"')
        return self


class EngineChoice(_Section):
    default: EngineName = "container"
    allowed: tuple[EngineName, ...] = Field(default=("container", "microvm"), min_length=1)

    @model_validator(mode="after")
    def _allows_its_default(self) -> Self:
        if "default" in self.model_fields_set and self.default not in self.allowed:
            raise ValueError("the default must be one of those allowed")
        return self


class Engine(EngineChoice):
    projects: dict[str, EngineChoice] = {}
    kvm: bool = True
    emulation: bool = True
    microvm_patience: Duration = MINUTE_MS
    stop_grace: Annotated[Interval, such_that(lambda n: n <= MINUTE_MS, 'at most "1m"')] = (
        10 * SECOND_MS
    )
    cgroup_parent: Path | None = None

    def of(self, project: str) -> EngineChoice:
        """What a project's own table leaves out is the server's."""
        own = self.projects.get(project, EngineChoice())
        allowed = own.allowed if "allowed" in own.model_fields_set else self.allowed
        default = own.default if "default" in own.model_fields_set else self.default
        return EngineChoice(default=default if default in allowed else allowed[0], allowed=allowed)


class OidcRule(_Section):
    issuer: Annotated[str, checked(oidc_rules.check_issuer)]
    audience: Annotated[str, Field(min_length=1)]
    project: Annotated[str, checked(oidc_rules.check_project)]
    claims: dict[str, Annotated[tuple[str, ...], BeforeValidator(oidc_rules.as_values)]] = {}
    read_only: bool = False
    exchange_for: Duration | None = None

    @model_validator(mode="after")
    def _names_someone(self) -> Self:
        oidc_rules.check_conditions(self.issuer, self.claims)
        return self


class Settings(_Section):
    format: Annotated[int, whole(1, FORMAT)] = FORMAT
    server: Server = Server()
    tls: Tls = Tls()
    defaults: Defaults = Defaults()
    limits: Limits = Limits()
    capacity: Capacity = Capacity()
    quotas: Quotas = Quotas()
    retention: Retention = Retention()
    pool: Pool = Pool()
    storage: Storage = Storage()
    images: Images = Images()
    network: Network = Network()
    previews: Previews = Previews()
    engine: Engine = Engine()
    oidc: tuple[OidcRule, ...] = ()

    @model_validator(mode="after")
    def _allows_its_defaults(self) -> Self:
        for key in sorted(self.defaults.model_fields_set):
            if getattr(self.defaults, key) > getattr(self.limits, key):
                raise ValueError(f"defaults.{key} is above limits.{key}. Raise that")
        return self


def sections() -> dict[str, type[BaseModel]]:
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    return {name: type(each) for name, each in defaults.items() if isinstance(each, _Section)}


def table_name(project: str) -> str:
    return project if re.fullmatch(r"[\w-]+", project) else f'"{project}"'
