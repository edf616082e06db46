"""`ADD` downloads and decompresses in a sandbox of the built-in image, beside the step's own.

The step's image may have no program at all, and the server must not parse what a build gives it.
The second sandbox has the same policy and limits, and streams what it makes into the first.
"""

import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from dataclasses import dataclass
from importlib import resources
from urllib.parse import urlsplit

from pinfold.control.builds.dockerfile.steps import Checkout, Download
from pinfold.control.builds.steps import network
from pinfold.control.builds.steps.job import Job, Layer, StepFailedError
from pinfold.control.builds.steps.mounts import mounted
from pinfold.control.builds.steps.origins import OpenOrigin
from pinfold.control.builds.steps.sandboxes import HOSTNAME, StepSandboxes
from pinfold.control.builds.steps.selection import select
from pinfold.control.builds.steps.tools_script import HEAD_BYTES, NO_ARCHIVE, may_be_archive
from pinfold.control.network.egress import Egress
from pinfold.control.sessions.sources import script_for
from pinfold.host.guest import building
from pinfold.host.guest.building import PARCEL, Order, Placement
from pinfold.host.guest.link import Guest
from pinfold.host.linux.process import STANDARD_PATH
from pinfold.model.egress.policy import Source
from pinfold.model.io.streams import ChunkReader
from pinfold.model.machine.execution import ROOT, Exit, Program, Stream

_KEPT_COMPLAINT_BYTES = 600
_DIRECTORY = "/source"
_CHECK_COMMIT = """
commit=$(git rev-parse HEAD)
case $commit in
"$CHECKSUM"*) ;;
*) echo "its commit is $commit, but --checksum wants $CHECKSUM" >&2; exit 1 ;;
esac
"""
_DROP_GIT = "find . -name .git -prune -exec rm -rf {} +"


class _NoArchiveError(Exception):
    """A compressed file turned out to hold something other than a tar archive."""


@dataclass(frozen=True, slots=True)
class Tools:
    """Runs git or `tools_script.py`, and places the files that come of it."""

    _sandboxes: StepSandboxes
    _egress: Egress

    async def download(
        self, job: Job, source: Download, guest: Guest, placement: Placement, *, unpack: bool
    ) -> None:
        url = urlsplit(source.url)
        task = f"fetch {url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        async with self._sandboxes.reading(job, Layer(await job.tools()), online=True) as tools:
            env = network.variables(self._egress, job, tools) | {"CHECKSUM": source.checksum or ""}
            async with mounted(tools, await network.files(self._egress, tools)):
                if source.checkout:
                    origin = await _clone(tools.guest, source.url, source.checkout, env, task)
                    matches = await select(origin, source.checkout.directory)
                    orders = [order for match in matches for order in match.orders]
                    await origin.copy_to(guest, orders, placement)
                    return
                env |= {"URL": source.url, "NAME": source.name, "UNPACK": "1" * unpack}
                async with contextlib.aclosing(_script(tools.guest, env, None, task)) as parcels:
                    await building.place(guest, placement, parcels)

    async def unpack(
        self, job: Job, origin: OpenOrigin, path: str, guest: Guest, placement: Placement
    ) -> bool:
        """Unpack a file if it is a tar archive, and say whether it was one."""
        gathering = building.gather(origin.guest, origin.root, [Order("f", path, "archive")])
        async with contextlib.aclosing(gathering) as stream:
            reader = ChunkReader(stream)
            *_, name, target, attributes, size, _, _ = PARCEL.unpack(await reader.read(PARCEL.size))
            async for _ in reader.stream(name + target + attributes):
                pass
            if not may_be_archive(head := await reader.read(min(size, HEAD_BYTES))):
                return False

            async def content() -> AsyncIterator[bytes]:
                yield head
                async for chunk in reader.stream(size - len(head)):
                    yield chunk

            try:
                async with (
                    self._sandboxes.reading(job, Layer(await job.tools())) as tools,
                    contextlib.aclosing(
                        _script(tools.guest, {}, content(), f"unpack {path!r}")
                    ) as parcels,
                ):
                    await building.place(guest, placement, parcels)
            except _NoArchiveError:
                return False
        return True


async def _clone(
    guest: Guest, url: str, checkout: Checkout, env: Mapping[str, str], task: str
) -> OpenOrigin:
    """Clone a repository. Its login comes in variables, as git would write an address to .git."""
    parts = urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2])
    source = Source("git", bare.geturl(), 1, checkout.revision, in_subdirectory=False)
    script, given = script_for(source)
    given |= {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{parts.scheme}://{parts.netloc}/.insteadOf",
        "GIT_CONFIG_VALUE_0": f"{bare.scheme}://{bare.netloc}/",
    }
    script += _CHECK_COMMIT + ("" if checkout.keep_git else _DROP_GIT)
    async for _ in _output(guest, ["sh", "-ec", script], {**env, **given}, None, task):
        pass
    return OpenOrigin(guest, _DIRECTORY, "the repository")


async def _script(
    guest: Guest, env: Mapping[str, str], stdin: AsyncIterable[bytes] | None, task: str
) -> AsyncGenerator[bytes]:
    """Yield the script's parcels. Their end is added here, once the script has succeeded."""
    argv = ["/usr/bin/python3", "-I", "-S", "-c", _source()]
    async with contextlib.aclosing(_output(guest, argv, env, stdin, task)) as parcels:
        async for chunk in parcels:
            yield chunk
    yield building.END_OF_PARCELS


async def _output(
    guest: Guest,
    argv: list[str],
    env: Mapping[str, str],
    stdin: AsyncIterable[bytes] | None,
    task: str,
) -> AsyncGenerator[bytes]:
    program, complaint = Program(argv, ROOT, _DIRECTORY, {"PATH": STANDARD_PATH, **env}), b""
    async with contextlib.aclosing(building.run(guest, program, HOSTNAME, stdin)) as events:
        async for event in events:
            if not isinstance(event, Exit):
                if event.stream == Stream.STDOUT:
                    yield bytes(event.data)
                else:
                    complaint = (complaint + event.data)[-_KEPT_COMPLAINT_BYTES:]
            elif event.code == NO_ARCHIVE and stdin is not None:
                raise _NoArchiveError
            elif event.code:
                said = " ".join(complaint.decode(errors="replace").split()).rstrip(".")
                why = said or (event.cause or f"exit code {event.code}").replace("_", " ")
                raise StepFailedError(f"Could not {task}: {why}.")


@functools.cache
def _source() -> str:
    return resources.files(__package__).joinpath("tools_script.py").read_text()
