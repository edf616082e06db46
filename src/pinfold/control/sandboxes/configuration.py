"""A sandbox's configuration is the server's defaults with a request's changes, within limits."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from pinfold.control.settings import Settings
from pinfold.model.egress.policy import Policy, PolicyChange
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.execution import MAX_VARIABLES, Resources
from pinfold.model.records import DEFAULT_REGION, SandboxConfig
from pinfold.model.units import MIB, format_duration, format_size

MEMORY_MIB_PER_VCPU = 2048


@dataclass(frozen=True, slots=True)
class ConfigChanges:
    """This record holds a request's changes, by field of SandboxConfig and Resources."""

    fields: dict[str, Any] = field(default_factory=dict)
    resources: dict[str, int] = field(default_factory=dict)
    network: PolicyChange | None = None
    """The change to the network policy. `Policies` applies it, as presets depend on the image."""
    added_env: dict[str, str] = field(default_factory=dict)
    """Variables to set, keeping the others. A caller cannot do that, since no answer has them."""


def default_config(settings: Settings) -> SandboxConfig:
    defaults, limits = settings.defaults, settings.limits
    vcpus = min(defaults.vcpus, limits.vcpus)
    resources = Resources(
        vcpus=vcpus,
        memory_mib=_memory_for(vcpus, settings),
        processes=min(defaults.processes, limits.processes),
        disk_bytes=min(defaults.disk, limits.disk),
    )
    timeout_ms = min(defaults.timeout, limits.timeout)
    network = Policy(settings.network.default_policy)
    return SandboxConfig(resources, timeout_ms, DEFAULT_REGION, network, timeout_is_default=True)


def apply_changes(
    config: SandboxConfig, changes: ConfigChanges, settings: Settings
) -> SandboxConfig:
    asked, limits = dict(changes.resources), settings.limits
    for name, wire_name, key, most, shown in (
        ("vcpus", "vcpus", "vcpus", limits.vcpus, limits.vcpus),
        ("memory_mib", "memory", "memory", limits.memory // MIB, f"{limits.memory // MIB} MiB"),
        ("processes", "processes", "processes", limits.processes, limits.processes),
        ("disk_bytes", "diskBytes", "disk", limits.disk, format_size(limits.disk)),
    ):
        if asked.get(name, 0) > most:
            raise InvalidRequestError(
                f"resources.{wire_name}: at most {shown} (limits.{key} in config.toml)."
            )
    if "vcpus" in asked:
        asked.setdefault("memory_mib", _memory_for(asked["vcpus"], settings))
    resources = dataclasses.replace(config.resources, **asked)
    fields = changes.fields | _lifetime(changes.fields, settings)
    config = dataclasses.replace(config, **fields, resources=resources)
    if changes.added_env:
        config = dataclasses.replace(config, env=config.env | changes.added_env)
        if len(config.env) > MAX_VARIABLES:
            raise InvalidRequestError(f"env: at most {MAX_VARIABLES} variables in all. Use a file.")
    if config.region in config.failover_regions:
        raise InvalidRequestError(f"failoverRegions: must not hold the region, {config.region!r}.")
    return config


def check_timeout(field_name: str, timeout_ms: int, settings: Settings) -> None:
    if timeout_ms > settings.limits.timeout:
        raise InvalidRequestError(
            f"{field_name}: a session may last {format_duration(settings.limits.timeout)} in all "
            f"(limits.timeout in config.toml), not {format_duration(timeout_ms)}.",
            code="sandbox_timeout_invalid",
        )


def _lifetime(fields: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the fields that follow from a timeout or an idle time. Each replaces the other."""
    idle_ms = fields.get("idle_ms")
    if not (timeout_ms := fields.get("timeout_ms", idle_ms)):
        return {}
    if idle_ms not in (None, timeout_ms):
        raise InvalidRequestError("Set idle or timeout, not both: idle takes a timeout's place.")
    check_timeout("idle" if idle_ms else "timeout", timeout_ms, settings)
    return {"timeout_ms": timeout_ms, "idle_ms": idle_ms, "timeout_is_default": False}


def _memory_for(vcpus: int, settings: Settings) -> int:
    return min(vcpus * MEMORY_MIB_PER_VCPU, settings.limits.memory // MIB)
