"""Declares every setting. The manual's reference is generated from the docstrings here."""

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
from pinfold.model.machine.engines import EngineName
from pinfold.model.machine.storage import DriverSetting
from pinfold.model.records import NEVER
from pinfold.model.units import DAY_MS, GIB, HOUR_MS, MIB, MINUTE_MS, SECOND_MS, TIB

FORMAT = 1
DEFAULT_PORT = 7466


class _Section(BaseModel):
    """A section is a table of config.toml. It refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Server(_Section):
    """These settings say where the server listens for plain HTTP, and how others reach it."""

    host: Host = "127.0.0.1"
    """The server listens for plain HTTP at this address."""
    port: Annotated[int, whole(0, 65535)] = DEFAULT_PORT
    """The server listens on this port. A home other than the default gets a free one set here."""
    allow_plain_http: bool = False
    """Plain HTTP beyond loopback, at `server.host` or `previews.host`, needs this to be true, since
    tokens then cross the network unencrypted.
    """
    public_url: Origin | None = None
    """Other machines reach the API at this URL, such as `"https://pinfold.example.com"`.

    The URLs of terminals are made from it.
    """
    trusted_proxies: Ranges = ()
    """`X-Forwarded-For` and `X-Forwarded-Proto` are believed from up to 256 addresses or CIDRs."""

    @property
    def is_loopback(self) -> bool:
        return oidc_rules.is_loopback(self.host)


class Certified(_Section):
    """A listener speaks TLS if it has a certificate and a key."""

    certificate: File | None = None
    """This PEM file, of up to 1 MiB, holds the certificate. With it, the listener speaks TLS."""
    key: File | None = None
    """This PEM file, of up to 1 MiB, holds the certificate's key. It may be the same file."""

    @model_validator(mode="after")
    def _has_both_or_neither(self) -> Self:
        if bool(self.certificate) != bool(self.key):
            raise ValueError("set both certificate and key. They may name the same file")
        return self


class Tls(Certified):
    """With a certificate and a key, the API is also served with TLS."""

    host: Host = "0.0.0.0"
    """The server listens for TLS at this address. `"::"` is IPv6 alone."""
    port: Port = 443
    """The server listens for TLS on this port."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.model_fields_set and not (self.certificate or self.key):
            raise ValueError("nothing listens there until you set certificate and key")
        return self


class Defaults(_Section):
    """A sandbox or drive gets these defaults unless it asks otherwise. None may pass its limit."""

    timeout: Duration = 5 * MINUTE_MS
    """A session lasts this long."""
    vcpus: Count = 2
    """A sandbox has this many vCPUs, and 2 GiB of memory for each unless it asks otherwise."""
    processes: Count = 4096
    """A sandbox may have this many processes and threads."""
    disk: Size = 32 * GIB
    """A sandbox may write this much, apart from its drives."""
    drive_size: Size = TIB
    """A new drive may grow to this size."""


class Limits(_Section):
    """No request may go past these limits. The sum of all sandboxes' may exceed the machine."""

    timeout: Duration = 24 * HOUR_MS
    """A session may last this long, extensions included."""
    vcpus: Count = 32
    """One sandbox may ask for this many vCPUs."""
    memory: Size = 64 * GIB
    """One sandbox may ask for this much memory."""
    processes: Count = 16384
    """One sandbox may ask for this many processes and threads."""
    disk: Size = TIB
    """One sandbox may ask for this much disk."""
    drive_size: Size = 16 * TIB
    """No drive may be larger than this."""
    sessions: Count = 1000
    """This many sandboxes may run at once. Past that, a create waits for room."""
    upload: Size = 32 * GIB
    """The files in one upload may add up to this size."""
    image: Size = 32 * GIB
    """One image may be this large, packed or unpacked."""


class Capacity(_Section):
    """These settings bound what all sandboxes together take of the machine."""

    memory: Annotated[Size, such_that(lambda n: n >= 64 * MIB, 'at least "64M"')] | None = None
    """If it is set, all sandboxes together get at most this much memory."""
    reserve: Size | None = None
    """This much memory is kept from sandboxes, for the host and the server.

    Unset, it is a tenth of the memory, but at least `"512M"` and at most half.
    """
    processes: Annotated[int, whole(64, 1_000_000)] | None = None
    """If it is set, all sandboxes together get at most this many processes and threads."""
    wait: Annotated[Interval, such_that(lambda n: n <= MINUTE_MS, 'at most "1m"')] = 5 * SECOND_MS
    """A create waits this long for room, from `"0s"` to `"1m"`."""


class Quota(_Section):
    """A quota limits what one project may use. None stands for `"unlimited"`."""

    sessions: CountQuota = None
    """A project may have this many sandboxes running, starting or waiting for room."""
    vcpus: CountQuota = None
    """The vCPUs of a project's running, starting and waiting sandboxes may add up to this."""
    memory: SizeQuota = None
    """The memory of a project's running, starting and waiting sandboxes may add up to this."""
    sandboxes: CountQuota = None
    """A project may have this many sandboxes, running or stopped."""
    drives: CountQuota = 10_000
    """A project may have this many drives."""
    storage: SizeQuota = None
    """A project's snapshots, images, build cache and drives' latest versions may total this."""


class Quotas(Quota):
    """Quotas limit what each project may use. Any of them may be `"unlimited"`."""

    projects: dict[Project, Quota] = {}
    """A table such as `[quotas.projects.ci]` has the quotas in which one project differs."""

    def of(self, project: str, key: str) -> tuple[int | None, str]:
        """Return a project's quota, and the name of the setting that it comes from."""
        own = self.projects.get(project)
        if own and key in own.model_fields_set:
            return getattr(own, key), f"quotas.projects.{table_name(project)}.{key}"
        return getattr(self, key), f"quotas.{key}"


class Retention(_Section):
    """Retention is how long snapshots, versions and records last. A duration may be `"never"`."""

    snapshots: Expiration = NEVER
    """A new snapshot that names no expiry expires this long after its last use.

    Those of panes and agent runs are spared.
    """
    superseded_snapshots: CountQuota = 2
    """A sandbox keeps this many of its superseded snapshots. It may be `"unlimited"`."""
    superseded_snapshot_age: Expiration = 30 * DAY_MS
    """A superseded snapshot is kept for this long."""
    drive_versions: Count = 20
    """A new drive keeps this many versions."""
    build_cache: Expiration = 14 * DAY_MS
    """A step of a build stays cached for this long after its last use."""
    build_cache_size: Size = 20 * GIB
    """Each project's build cache is cut back to this size, or to half of its storage quota."""
    unresumable_sandboxes: Expiration = 14 * DAY_MS
    """A stopped sandbox that has no snapshot is kept for this long."""
    history: Expiration = 90 * DAY_MS
    """The records of past sessions and deleted snapshots are kept for this long."""


class Pool(_Section):
    """The warm pool starts sessions in advance, so that a create need not wait for one."""

    most: Annotated[int, whole(0, 10_000)] = 128
    """The pool holds at most this many sessions in all. 0 turns it off."""
    spare: Annotated[int, whole(0, 10_000)] = 2
    """It keeps this many of each kind of container in use, and of the default image even if unused.
    """
    microvms: Annotated[int, whole(0, 10_000)] = 2
    """This many of the pool's sessions may be microVMs."""
    window: Duration = 10 * MINUTE_MS
    """The pool remembers a burst of demand for this long."""


class Storage(_Section):
    """These settings say how the files of sandboxes, snapshots and drives are stored."""

    driver: DriverSetting = "auto"
    """The driver is `"auto"`, `"btrfs"` or `"directory"`. The home's first use fixes it."""
    reserve: Size = 2 * GIB
    """With less than this free, new work is refused. Below half of it, sandboxes are stopped."""


class Images(_Section):
    """These settings say how images are built and pulled."""

    cache: Path = Path("/var/cache/pinfold")
    """Built layers are kept in this directory, which all homes share."""
    insecure_registries: tuple[str, ...] = ()
    """These registries need no TLS, and every project may use them, even on a private address."""


class Network(_Section):
    """These settings say what sandboxes may reach."""

    default_policy: Literal["allow-all", "deny-all"] = "allow-all"
    """A sandbox that names no policy gets this one: `"allow-all"` or `"deny-all"`."""
    exceptions: tuple[Annotated[str, checked(normalise_exception)], ...] = ()
    """A policy may reach these private places: `"name:port"`, `"*.name:port"`, `"CIDR"` or
    `"CIDR:port"`.
    """
    guarded: tuple[Annotated[str, checked(normalise_cidr)], ...] = ()
    """These CIDRs are kept out of reach too, such as a public address that a router maps to this
    machine.
    """
    resolvers: tuple[Annotated[str, checked(parse_resolver)], ...] = ()
    """These DNS servers are used in place of the machine's `/etc/resolv.conf` and `/etc/hosts`."""
    proxy_resolves: bool = False
    """If this is true, the upstream proxy is given names instead of checked addresses.

    The proxy must then guard your network itself.
    """


class Previews(Certified):
    """Previews serve sandboxes' ports. With a certificate, their wildcard has TLS."""

    url: Wildcard | None = None
    """Previews are served under this wildcard, such as `"https://*.previews.example.com"`.

    Unset, each preview has a loopback address.
    """
    host: Host = "127.0.0.1"
    """Requests for the wildcard arrive at this address."""
    port: Port | None = None
    """Requests for the wildcard arrive on this port, which is `server.port` + 1 if unset.

    Loopback previews have the API's own port number if the API is on loopback.
    """
    keep_host: bool = False
    """Apps see the preview's own `Host` and `Origin` rather than localhost, and must allow them."""
    wait: Annotated[Duration, such_that(lambda n: n <= 10 * MINUTE_MS, 'at most "10m"')] = MINUTE_MS
    """A visit waits this long for its sandbox to wake and its service to listen, up to 10m."""

    @model_validator(mode="after")
    def _says_https_if_it_speaks_it(self) -> Self:
        if self.certificate and not (self.url or "").startswith("https:"):
            raise ValueError('a certificate needs a url like "https://*.previews.example.com"')
        return self


class EngineChoice(_Section):
    """These settings say which engines a project may use."""

    default: EngineName = "container"
    """A sandbox that names no engine gets this one or, if that is not allowed, the first that is.
    """
    allowed: tuple[EngineName, ...] = Field(default=("container", "microvm"), min_length=1)
    """A sandbox whose engine is not one of these cannot be created or resumed."""
    pausing: bool = True
    """Sandboxes may be pausable. If this is false, no memory is saved and none is restored."""

    @model_validator(mode="after")
    def _allows_its_default(self) -> Self:
        if "default" in self.model_fields_set and self.default not in self.allowed:
            raise ValueError("the default must be one of those allowed")
        return self


class Engine(EngineChoice):
    """These settings say what isolates sandboxes, and how they are stopped."""

    projects: dict[str, EngineChoice] = {}
    """A table such as `[engine.projects.ci]` gives one project its own choice of the above."""
    kvm: bool = True
    """MicroVMs may try KVM. If this is false, `/dev/kvm` is never opened."""
    emulation: bool = True
    """MicroVMs may be emulated where KVM does not work."""
    microvm_patience: Duration = MINUTE_MS
    """A microVM may take this long to answer, or to write its disk at a stop."""
    stop_grace: Annotated[Interval, such_that(lambda n: n <= MINUTE_MS, 'at most "1m"')] = (
        10 * SECOND_MS
    )
    """A stop waits this long for processes to exit before it kills them, from `"0s"` to `"1m"`."""
    cgroup_parent: Path | None = None
    """On cgroup v2 without systemd, sandboxes are put in this cgroup, which must be empty."""

    def of(self, project: str) -> EngineChoice:
        """Return a project's engines. What its own table leaves out is as for the whole server."""
        own = self.projects.get(project, EngineChoice())
        allowed = own.allowed if "allowed" in own.model_fields_set else self.allowed
        default = own.default if "default" in own.model_fields_set else self.default
        pausing = own.pausing if "pausing" in own.model_fields_set else self.pausing
        default = default if default in allowed else allowed[0]
        return EngineChoice(default=default, allowed=allowed, pausing=pausing)


class OidcRule(_Section):
    """Each `[[oidc]]` table accepts the OIDC tokens of one issuer.

    The first rule that a token meets gives it its project.
    """

    issuer: Annotated[str, checked(oidc_rules.check_issuer)]
    """This is exactly the token's `iss`. It must be https, unless it is on loopback."""
    audience: Annotated[str, Field(min_length=1)]
    """The token's `aud` must have this.

    Use the server's URL, so that a token meant for another service is no good here.
    """
    project: Annotated[str, checked(oidc_rules.check_project)]
    """The token gets this project, in which `{CLAIM}` stands for that claim's value.

    If the result is no project's name, the rule is not met.
    """
    claims: dict[str, Annotated[tuple[str, ...], BeforeValidator(oidc_rules.as_values)]] = {}
    """Each claim must have one of the values given, and a rule must give some.

    A claim that is a list needs one such item. A value that ends in `/*` or `:*` is a prefix.
    """
    read_only: bool = False
    """If this is true, the token may only read."""
    exchange_for: Duration | None = None
    """A token that the caller makes may last this long. Unset, none outlasts the OIDC token."""

    @model_validator(mode="after")
    def _names_someone(self) -> Self:
        oidc_rules.check_conditions(self.issuer, self.claims)
        return self


class Settings(_Section):
    """This is the whole of config.toml, with the variables that override it."""

    format: Annotated[int, whole(1, FORMAT)] = FORMAT
    """This is the version of the file's format. Pinfold refuses one newer than it knows."""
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
    """Spell a project's name as a TOML key."""
    return project if re.fullmatch(r"[\w-]+", project) else f'"{project}"'
