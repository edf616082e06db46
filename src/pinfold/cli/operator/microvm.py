"""Sets up the microVM engine for `pinfold setup`, and asks before a risky trial of KVM."""

from pinfold.cli.output.display import notify, progress
from pinfold.cli.output.questions import require_yes
from pinfold.model.errors import PinfoldError
from pinfold.sdk.admin.engines import EngineInfo, Engines
from pinfold.sdk.transport.client import Client


def set_up_microvm(
    client: Client, *, named: bool, try_kvm: bool, rebuild: bool
) -> EngineInfo | None:
    """Prepare the engine if the operator `named` it, or if it is the default.

    Only an operator who named it is asked about KVM. `try_kvm` is a yes given in advance.
    """
    engine = next((each for each in Engines.list(client=client) if each.name == "microvm"), None)
    if not (named or (engine and engine.default)):
        return None
    risk = engine.kvm_risk if engine else None
    accepted = bool(named and risk and (try_kvm or _agrees(risk)))
    with progress() as report:
        return Engines.prepare_microvm(
            rebuild=rebuild, probe=True, accept_risk=accepted, progress=report, client=client
        )


def _agrees(risk: str) -> bool:
    try:
        require_yes(f"{risk} Try KVM now?", otherwise="KVM was not tried.", flag="--try-kvm")
    except PinfoldError as refusal:
        notify(refusal.message)
        return False
    return True
