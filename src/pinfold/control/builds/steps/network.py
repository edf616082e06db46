"""Lets a step's command use the network, and leaves nothing of that in its layer.

An ordinary session writes its resolver and CAs into /etc. Here they are mounted or lent instead.
"""

import contextlib
from collections.abc import AsyncIterator, Mapping

from pinfold.control.builds.steps.job import Job
from pinfold.control.builds.steps.mounts import MemoryFile
from pinfold.control.builds.steps.sandboxes import HOSTNAME, StepSandbox
from pinfold.control.network import apt_mirrors, etc_files, trust
from pinfold.control.network.egress import Egress
from pinfold.host.guest.building import call_applet
from pinfold.host.guest.files import Files
from pinfold.model.egress.places import SESSION_DIRECTORY
from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.model.machine.execution import ROOT
from pinfold.model.units import MIB

_HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost ip6-loopback\n"
CAS = f"{SESSION_DIRECTORY}/private-cas.crt"
"""This is not where a session has its CA: built-in images link there, and would keep the CAs."""
_BUNDLE = f"{SESSION_DIRECTORY}/ca-certificates.crt"
"""The variables name this copy, which stays whole while a command installs or rebuilds its own."""
_MAX_BUNDLE_BYTES = 4 * MIB
# update-ca-certificates runs this after it has rebuilt the bundle. guest/pem.c knows the marks.
_HOOK_PATH = "/etc/ca-certificates/update.d/pinfold"
_HOOK = f"""#!/bin/sh
mark='# Added by Pinfold for this sandbox'
grep -qxF "$mark" {trust.BUNDLE} ||
    {{ echo; echo "$mark"; cat {CAS}; echo '# End of what Pinfold added'; }} >> {trust.BUNDLE}
"""


def variables(egress: Egress, job: Job, sandbox: StepSandbox) -> dict[str, str]:
    """Return what mirrors, brokered keys and private CAs need. Without those it is nothing."""
    bundles = dict.fromkeys(trust.VARIABLES, _BUNDLE) if sandbox.cas else {}
    return etc_files.placeholders(job.config.network) | egress.mirror_variables | bundles


async def files(egress: Egress, sandbox: StepSandbox) -> list[MemoryFile]:
    """Return the files to mount. A command may write to those in /etc, as under `docker run`."""
    texts = egress.build_files(sandbox.image) | {"/etc/hosts": _HOSTS}
    method = texts.pop(apt_mirrors.METHOD, "")
    found = [MemoryFile(path, text.encode(), read_only=False) for path, text in texts.items()]
    if method:
        found.append(MemoryFile(apt_mirrors.METHOD, method.encode(), 0o755))
    if cas := sandbox.cas.encode():
        bundle = await _own_bundle(sandbox) or trust.public_cas()
        found += MemoryFile(CAS, cas), MemoryFile(_BUNDLE, bundle + b"\n" + cas)
        found.append(MemoryFile(_HOOK_PATH, _HOOK.encode(), 0o755))
    return found


@contextlib.asynccontextmanager
async def trusting(sandbox: StepSandbox, env: Mapping[str, str]) -> AsyncIterator[None]:
    """Put the CAs in the image's own stores for the block, as some programs read no variable."""
    if not sandbox.cas:
        yield
        return
    stores = trust.system_store_paths(env)
    await call_applet(sandbox.guest, "trust", CAS, *stores)
    try:
        yield
    except PinfoldError:
        with contextlib.suppress(PinfoldError):
            await call_applet(sandbox.guest, "trust", "", *stores)
        raise
    await call_applet(sandbox.guest, "trust", "", *stores)


async def _own_bundle(sandbox: StepSandbox) -> bytes:
    for path in trust.BUNDLES:
        bundle = b""
        with contextlib.suppress(NotFoundError, InvalidRequestError):
            async with contextlib.aclosing(Files(sandbox.guest, ROOT).read(path)) as chunks:
                async for chunk in chunks:
                    if len(bundle := bundle + chunk) > _MAX_BUNDLE_BYTES:
                        break
            return bundle
    return b""
