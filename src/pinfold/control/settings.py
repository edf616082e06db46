"""config.toml."""

import difflib
import re
import socket
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from pinfold.control import oidc_rules
from pinfold.host.linux.files import write_durably
from pinfold.host.network.patterns import normalise_cidr, normalise_exception, parse_resolver
from pinfold.model.engines import EngineName
from pinfold.model.errors import InvalidRequestError
from pinfold.model.home import DEFAULT_HOME
from pinfold.model.storage import DriverSetting
from pinfold.model.tokens import PROJECT_ADVICE, PROJECT_PATTERN
from pinfold.model.units import (
    DAY_MS,
    GIB,
    HOUR_MS,
    MIB,
    MINUTE_MS,
    SECOND_MS,
    TIB,
    parse_duration,
    parse_size,
)

FORMAT = 1
DEFAULT_PORT = 7466
_OTHER_PORTS = range(7467, 32768)
"""Below the ephemeral range, so that no outgoing connection takes one while the server is down."""


def _spelled(parse: Callable[[str], int], example: str) -> BeforeValidator:
    def convert(value: object) -> int:
        if not isinstance(value, str):
            raise ValueError(f'write it in quotes with its unit, like "{example}"')
        try:
            return parse(value)
        except InvalidRequestError as error:
            raise ValueError(error.message.removesuffix(".")) from None

    return BeforeValidator(convert)


def _checked(check: Callable[[str], object]) -> AfterValidator:
    def validate(text: str) -> str:
        try:
            check(text)
        except InvalidRequestError as error:
            raise ValueError(error.message.removesuffix(".")) from None
        return text

    return AfterValidator(validate)


def _such_that(holds: Callable[[int], bool], advice: str) -> AfterValidator:
    """For a bound that pydantic would give in bytes or milliseconds."""

    def validate(value: int) -> int:
        if not holds(value):
            raise ValueError(advice)
        return value

    return AfterValidator(validate)


def _check_wildcard(url: str) -> None:
    if not re.fullmatch(r"https?://\*(\.[a-z0-9-]+)+(:[0-9]{1,5})?", url):
        raise ValueError('write it in lower case, like "https://*.previews.example.com"')


def _check_project(name: str) -> str:
    if not re.fullmatch(PROJECT_PATTERN, name):
        raise ValueError(PROJECT_ADVICE)
    return name


Duration = Annotated[int, _spelled(parse_duration, "10m"), Field(gt=0, le=3650 * DAY_MS)]
Expiration = Annotated[
    int, _spelled(lambda text: 0 if text == "never" else parse_duration(text), "30d")
]
Size = Annotated[int, _spelled(parse_size, "2G"), Field(gt=0, le=1024 * TIB)]
Count = Annotated[int, Field(gt=0, le=1_000_000, strict=True)]
_OR_UNLIMITED = BeforeValidator(lambda value: None if value == "unlimited" else value)
CountQuota = Annotated[Annotated[int, Field(ge=0, le=10**9, strict=True)] | None, _OR_UNLIMITED]
SizeQuota = Annotated[Size | None, _OR_UNLIMITED]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Server(_Section):
    host: str = "127.0.0.1"
    port: int = Field(default=DEFAULT_PORT, ge=0, le=65535, strict=True)
    allow_plain_http: bool = False

    @property
    def is_loopback(self) -> bool:
        return oidc_rules.is_loopback(self.host)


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
    memory: Annotated[Size, _such_that(lambda n: n >= 64 * MIB, 'at least "64M"')] | None = None
    reserve: Size | None = None
    processes: Annotated[Count, Field(ge=64)] | None = None
    wait: Annotated[
        int, _spelled(parse_duration, "5s"), _such_that(lambda n: n <= MINUTE_MS, 'at most "1m"')
    ] = 5 * SECOND_MS


class Quota(_Section):
    """None is no limit."""

    sessions: CountQuota = None
    vcpus: CountQuota = None
    memory: SizeQuota = None
    sandboxes: CountQuota = None
    drives: CountQuota = 10_000
    storage: SizeQuota = None


class Quotas(Quota):
    projects: dict[Annotated[str, AfterValidator(_check_project)], Quota] = {}

    def of(self, project: str, key: str) -> tuple[int | None, str]:
        """A quota, and the setting that it comes from."""
        own = self.projects.get(project)
        if own and key in own.model_fields_set:
            table = project if re.fullmatch(r"[\w-]+", project) else f'"{project}"'
            return getattr(own, key), f"quotas.projects.{table}.{key}"
        return getattr(self, key), f"quotas.{key}"


class Retention(_Section):
    snapshots: Expiration = 30 * DAY_MS
    drive_versions: Count = 20
    unresumable_sandboxes: Expiration = 14 * DAY_MS
    history: Expiration = 90 * DAY_MS


class Pool(_Section):
    most: Annotated[int, Field(ge=0, le=10_000, strict=True)] = 128
    spare: Annotated[int, Field(ge=0, le=10_000, strict=True)] = 2
    microvms: Annotated[int, Field(ge=0, le=10_000, strict=True)] = 2
    window: Duration = 10 * MINUTE_MS


class Storage(_Section):
    driver: DriverSetting = "auto"
    reserve: Size = 2 * GIB


class Images(_Section):
    cache: Path = Path("/var/cache/pinfold")
    insecure_registries: tuple[str, ...] = ()


class Network(_Section):
    default_policy: Literal["allow-all", "deny-all"] = "allow-all"
    exceptions: tuple[Annotated[str, _checked(normalise_exception)], ...] = ()
    guarded: tuple[Annotated[str, _checked(normalise_cidr)], ...] = ()
    resolvers: tuple[Annotated[str, _checked(parse_resolver)], ...] = ()
    proxy_resolves: bool = False


class Previews(_Section):
    url: Annotated[str, _checked(_check_wildcard)] | None = None
    host: str = "127.0.0.1"
    port: int | None = Field(default=None, ge=1, le=65535, strict=True)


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
    cgroup_parent: Path | None = None

    def of(self, project: str) -> EngineChoice:
        """What a project's own table leaves out is the server's."""
        own = self.projects.get(project, EngineChoice())
        allowed = own.allowed if "allowed" in own.model_fields_set else self.allowed
        default = own.default if "default" in own.model_fields_set else self.default
        return EngineChoice(default=default if default in allowed else allowed[0], allowed=allowed)


class OidcRule(_Section):
    issuer: Annotated[str, _checked(oidc_rules.check_issuer)]
    audience: Annotated[str, Field(min_length=1)]
    project: Annotated[str, _checked(oidc_rules.check_project)]
    claims: dict[str, Annotated[tuple[str, ...], BeforeValidator(oidc_rules.as_values)]] = {}
    read_only: bool = False
    exchange_for: Duration | None = None

    @model_validator(mode="after")
    def _names_someone(self) -> Self:
        oidc_rules.check_conditions(self.issuer, self.claims)
        return self


class Settings(_Section):
    format: Literal[1] = 1
    server: Server = Server()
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


def settings_path(home: Path) -> Path:
    return home / "config.toml"


def load_settings(home: Path) -> Settings:
    path = settings_path(home)
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return Settings()
    try:
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        document = tomllib.loads(content.decode(encoding))
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{path} is not UTF-8. Save it in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequestError(f"{path} is not valid TOML: {error}.") from None
    if isinstance(found := document.get("format"), int) and found > FORMAT:
        raise InvalidRequestError(f"{path} has format {found}, from a newer Pinfold. Upgrade.")
    try:
        settings = Settings.model_validate(document)
    except ValidationError as error:
        raise InvalidRequestError(f"{path}: {_explain(error.errors()[0])}") from None
    for key in Defaults.model_fields:
        if key in settings.defaults.model_fields_set and (
            getattr(settings.defaults, key) > getattr(settings.limits, key)
        ):
            raise InvalidRequestError(f"{path}: defaults.{key} is above limits.{key}. Raise that.")
    return settings


def write_first_settings(home: Path) -> None:
    """Give a new home a port of its own, which then stays the same across restarts."""
    if not settings_path(home).exists():
        text = "# docs/configuration.md lists every setting. Restart the server after a change.\n"
        text += f"format = {FORMAT}\n\n[server]\nport = {_pick_port(home)}\n"
        write_durably(settings_path(home), text.encode(), mode=0o644)


def _pick_port(home: Path) -> int:
    # From the path, so that homes whose servers are stopped just now are unlikely to collide.
    first = int.from_bytes(bytes(home), "big") % len(_OTHER_PORTS)
    for port in [DEFAULT_PORT] * (home == DEFAULT_HOME) + [*_OTHER_PORTS[first:], *_OTHER_PORTS]:
        with socket.socket() as probe:
            try:
                probe.bind((Server().host, port))
            except OSError:
                continue
            return port
    return DEFAULT_PORT


def _explain(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return f"{key}: {error['msg'].removeprefix('Value error, ')}."
    known = list(Settings.model_fields)
    for name, section in Settings():
        if isinstance(section, _Section):
            known += [f"{name}.{field}" for field in type(section).model_fields]
    if error["loc"][0] == "oidc":
        known = [f"oidc.{error['loc'][1]}.{field}" for field in OidcRule.model_fields]
    elif error["loc"][:2] == ("quotas", "projects"):
        known = [f"quotas.projects.{error['loc'][2]}.{field}" for field in Quota.model_fields]
    elif error["loc"][0] == "quotas" and isinstance(error["input"], dict):
        known = [f"quotas.projects.{error['loc'][1]}"]
    misplaced = [each for each in known if each.endswith(f".{error['loc'][-1]}")]
    nearest = misplaced or difflib.get_close_matches(key, known, n=1, cutoff=0.5)
    return f"{key} is not a setting." + (f" Did you mean {nearest[0]}?" if nearest else "")
