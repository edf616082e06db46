"""Lists and prepares a server's engines. An engine is what isolates a sandbox."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, final

from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited
from pinfold.sdk.values import present

_ENGINES = "/pinfold/v1/engines"


@dataclass(frozen=True, kw_only=True)
class EngineInfo(Record):
    """Describes one of a server's engines, `container` or `microvm`."""

    name: str
    default: bool
    """Whether a sandbox that names no engine gets this one."""
    ready: bool
    """Whether it is set up. If not, its first sandbox waits for the set-up, or is refused."""
    pausing: Annotated[str, Wire(default="off")] = "off"
    """Whether its sandboxes may be pausable: `off`, `unprepared` until first use, or `prepared`."""
    accelerator: str | None
    """How microVMs run: `kvm` or `emulation`."""
    warning: str | None
    kvm_risk: str | None
    """Why trying KVM may take the server's machine down, if it may."""
    versions: Annotated[Mapping[str, str], Wire(default={})]


@final
class AsyncEngines:
    """Lists and prepares engines: `container` shares the host's kernel, and `microvm` does not."""

    @staticmethod
    async def list(*, client: Client | None = None) -> Sequence[EngineInfo]:
        """List the engines that this project may use."""
        answer = await Api.of(client).json(Call("GET", _ENGINES))
        return [parse(EngineInfo, raw) for raw in answer["engines"]]

    @staticmethod
    async def prepare_microvm(
        *,
        image: str | None = None,
        rebuild: bool = False,
        probe: bool = False,
        accept_risk: bool = False,
        progress: Callable[[str], object] | None = None,
        client: Client | None = None,
    ) -> EngineInfo:
        """Set up microVMs for `image` now, if need be, so that the first create does not wait.

        With an operator's token, `rebuild` fetches a current QEMU and kernel, and `probe` tries
        KVM again. Where the engine has a `kvm_risk`, that takes `accept_risk` too.
        """
        body = present(image=image, rebuild=rebuild, probe=probe, acceptRisk=accept_risk or None)
        call = Call("POST", f"{_ENGINES}/microvm/prepare", body=body, timeout=None)
        engines = await Api.of(client).outcome(call, "engines", progress)
        return next(parse(EngineInfo, raw) for raw in engines if raw["name"] == "microvm")

    @staticmethod
    async def prepare_pausing(
        *, progress: Callable[[str], object] | None = None, client: Client | None = None
    ) -> EngineInfo:
        """Fetch CRIU if need be, and prove that it can save and restore a container there."""
        call = Call("POST", f"{_ENGINES}/container/prepare", body={}, timeout=None)
        engines = await Api.of(client).outcome(call, "engines", progress)
        return next(parse(EngineInfo, raw) for raw in engines if raw["name"] == "container")


@final
class Engines:
    """Lists and prepares engines: `container` shares the host's kernel, and `microvm` does not."""

    list = static(waited(AsyncEngines.list))
    prepare_microvm = static(waited(AsyncEngines.prepare_microvm))
    prepare_pausing = static(waited(AsyncEngines.prepare_pausing))
