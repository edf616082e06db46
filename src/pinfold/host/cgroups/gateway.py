"""The gateway's cgroup lies beside the sessions', so that neither can take the other's memory."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cgroups import gauges
from pinfold.host.cgroups.limits import memory_settings, write_settings
from pinfold.host.cgroups.placement import V2
from pinfold.host.linux.process import Process
from pinfold.model.errors import UnavailableError


def gateway_directory(roots: Mapping[str, Path]) -> Path:
    """Return the gateway's cgroup, beside `roots`. It needs only the memory hierarchy."""
    sessions = roots.get("memory") or roots[V2]
    return sessions.with_name(f"{sessions.name}-gateway")


async def remove_gateway(roots: Mapping[str, Path]) -> None:
    """Remove the gateway's cgroup, killing any gateway that was too new to be adopted."""
    directory = gateway_directory(roots)
    while pids := gauges.members(directory):
        with contextlib.suppress(ProcessLookupError):
            process = Process(pids[0])
            # Membership is checked again with the pidfd open, in case the pid was reused.
            if process.pid in gauges.members(directory):
                await process.end()
    with contextlib.suppress(FileNotFoundError):
        directory.rmdir()


@dataclass(frozen=True, slots=True)
class GatewayCgroup:
    """This cgroup limits the network gateway's memory."""

    directory: Path
    memory_limit: int

    def confine(self, pid: int) -> None:
        """Put the process under the limit. If this raises, do not let that process serve."""
        try:
            self.directory.mkdir(exist_ok=True)
            v2 = (self.directory / "memory.max").exists()
            settings = memory_settings("", self.memory_limit, self.memory_limit, v2=v2)
            write_settings(settings, lambda _, file: f"{self.directory}/{file}")
            (self.directory / "cgroup.procs").write_text(str(pid))
        except OSError as error:
            raise UnavailableError(
                f"The network gateway's memory cannot be limited in {self.directory}: "
                f"{error.strerror}. `pinfold doctor` checks the cgroups."
            ) from None
