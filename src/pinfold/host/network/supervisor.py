"""The server keeps a gateway running, and hands it each session's sockets and policy."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from pinfold.host.cgroups.gateway import GatewayCgroup
from pinfold.host.cgroups.sockets import Uncharged
from pinfold.host.ids import IdRange
from pinfold.host.linux.files import closing_fd
from pinfold.host.network import patterns, protocol
from pinfold.host.network.gateway.synthetic import MOST_SAVED_BYTES
from pinfold.host.network.gateway_process import GatewayLostError, GatewayProcess, TokenListener
from pinfold.host.network.settings import AccessToken, NetworkOptions, SessionNetwork, Summary
from pinfold.host.network.wiring import wire
from pinfold.host.worker import Worker, shared
from pinfold.model.egress.policy import Connection
from pinfold.model.errors import InvalidRequestError, UnavailableError

log = logging.getLogger(__name__)

_HOST_FILES = {"hosts": Path("/etc/hosts"), "resolv_conf": Path("/etc/resolv.conf")}
_HOST_FILES_POLL_S = 5
_LONGEST_PAUSE_S = 5
_STEADY_AFTER_S = 30
_RESTART_PATIENCE_S = 10
_COUNT_PATIENCE_S = 5
_BUFFERS_SHARE = 1 / 3
"""The share of the gateway's memory for buffers. The rest is for the process and spikes."""


@dataclass(slots=True)
class _Session:
    """Holds what the server needs to hand a session to a new gateway."""

    name: str
    pidfd: int
    namespace: int
    settings: SessionNetwork | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def close(self) -> None:
        os.close(self.pidfd)
        os.close(self.namespace)


@dataclass(eq=False, repr=False)
class Network:
    """Gives sessions their network. Each is attached, configured as often as needed, and detached.

    Detach a session even if attaching failed or was cancelled.
    """

    _run_dir: Path
    _uid: int
    _options: NetworkOptions
    _cgroup: GatewayCgroup
    _uncharged: Uncharged
    _worker: Worker
    _gateway: GatewayProcess = field(init=False)

    def __post_init__(self) -> None:
        self._on_token_wanted: TokenListener = lambda key, refused: None
        self._sessions: dict[str, _Session] = {}
        self._replaced = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @classmethod
    async def open(
        cls,
        run_dir: Path,
        ids: IdRange,
        options: NetworkOptions,
        cgroup: GatewayCgroup,
        uncharged: Uncharged,
        worker: Worker,
    ) -> "Network":
        """Adopt the gateway that an earlier server left, or start one in the background.

        What the gateway holds for each session is kept up to date in `uncharged`.
        """
        _check(options)
        (run_dir / "names").mkdir(mode=0o700, parents=True, exist_ok=True)
        buffers = min(int(cgroup.memory_limit * _BUFFERS_SHARE), options.limits.all_buffer_bytes)
        options = replace(options, limits=replace(options.limits, all_buffer_bytes=buffers))
        network = cls(run_dir, ids.gateway, options, cgroup, uncharged, worker)
        await network._use(await GatewayProcess.adopt(run_dir, ids.gateway, network._note_held))
        network._tasks.append(asyncio.create_task(network._supervise()))
        if not options.resolvers:
            network._tasks.append(asyncio.create_task(network._follow_host_files()))
        return network

    async def attach(self, session: str, pid: int) -> None:
        """Give the network namespace of `pid` an eth0, which reaches nothing until configured.

        A session that the gateway already has keeps its policy and its connections.
        """
        if session not in self._sessions:
            self._sessions[session] = _hold(session, pid)
        await self._establish(self._sessions[session])

    def save_names(self, session: str, target: Path) -> None:
        """Copy what a session's synthetic addresses stand for. This blocks."""
        with open(self._names(session), "rb") as names:
            target.write_bytes(names.read(MOST_SAVED_BYTES))

    def load_names(self, session: str, source: Path) -> None:
        """Give a session that is yet to be attached the addresses of another. This blocks."""
        Path(self._names(session)).write_bytes(source.read_bytes())

    async def configure(self, session: str, settings: SessionNetwork) -> None:
        """Apply a policy. On return it is in force, and forbidden connections are cut."""
        has_rules = any(domain.rules for domain in settings.policy.domains)
        if has_rules and not (settings.ca_cert_pem and settings.ca_key_pem):
            raise InvalidRequestError("A policy with rules needs the sandbox's CA and its key.")
        if session not in self._sessions:
            raise UnavailableError(f"The session {session} has no network. It may have stopped.")
        await self._establish(self._sessions[session], settings)

    def listen_for_tokens(self, listener: TokenListener) -> None:
        """Say who answers the gateway's requests for tokens, with `give_token`."""
        self._on_token_wanted = self._gateway.on_token_wanted = listener
        self._gateway.tell("ask_again")

    def give_token(self, token: AccessToken, *, is_answer: bool) -> None:
        """Tell the gateway of a subscription's token. A gateway that misses this asks for it."""
        self._gateway.tell("token", token=token, is_answer=is_answer)

    async def dial(self, host: str, port: int) -> socket.socket:
        """Connect the server as a sandbox would be: by the same resolvers, proxy and guard."""
        result = await (await self._live_gateway()).call("dial", host=host, port=port)
        if not isinstance(result, socket.socket):
            raise UnavailableError(str(result))
        return result

    async def connections(self, session: str) -> list[Connection]:
        """Return a session's connection log, oldest first. It is lost if the gateway dies."""
        return (await self._summary("summarise", session)).connections

    async def carried_bytes(self, session: str) -> int:
        """Return the bytes that a session's connections have carried, or 0 if that is not known."""
        with contextlib.suppress(GatewayLostError, UnavailableError, TimeoutError):
            async with asyncio.timeout(_COUNT_PATIENCE_S):
                return int(await self._gateway.call("count", session=session))
        return 0

    async def detach(self, session: str) -> Summary:
        # This runs in its own task, so that a cancelled caller leaves nothing half released.
        return await asyncio.shield(self._detach(session))

    async def retain(self, sessions: set[str]) -> None:
        known = {*self._sessions, *self._gateway.sessions, *os.listdir(self._run_dir / "names")}
        await asyncio.gather(*map(self.detach, known - sessions))

    async def close(self) -> None:
        """Disconnect. The gateway runs until its last session dies, or is killed if it has none."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        while self._sessions:
            session = self._sessions.popitem()[1]
            async with session.lock:
                session.close()
        if self._gateway.sessions:
            self._gateway.leave()
        else:
            await self._gateway.end()

    async def _establish(self, session: _Session, settings: SessionNetwork | None = None) -> None:
        async with session.lock:
            if self._sessions.get(session.name) is not session:
                raise UnavailableError(f"The session {session.name} has stopped.")
            session.settings = settings or session.settings
            try:
                await self._bring_up_to_date(await self._live_gateway(), session)
            except GatewayLostError:
                await self._bring_up_to_date(await self._live_gateway(), session)

    async def _bring_up_to_date(self, gateway: GatewayProcess, session: _Session) -> None:
        if session.name not in gateway.sessions:
            await self._hand_over(gateway, session)
        if session.settings:
            await gateway.call("configure", session=session.name, settings=session.settings)

    async def _hand_over(self, gateway: GatewayProcess, session: _Session) -> None:
        with contextlib.ExitStack() as stack:
            try:
                sockets = await self._worker.call(wire, shared(session.namespace))
                fds = [stack.enter_context(each).fileno() for each in sockets]
                names = os.open(self._names(session.name), os.O_RDWR | os.O_CREAT, 0o600)
                fds += [stack.enter_context(closing_fd(names)), session.pidfd]
            except OSError as error:
                raise UnavailableError(
                    f"The sandbox's network could not be set up: {error.strerror}. "
                    "The kernel needs veth, nf_tables, nft_tproxy and nft_reject_ipv4."
                ) from None
            gateway.sessions.add(session.name)
            try:
                await gateway.call("attach", fds, session=session.name)
            except UnavailableError:
                gateway.sessions.discard(session.name)
                raise

    async def _detach(self, name: str) -> Summary:
        session = self._sessions.pop(name, None)
        async with session.lock if session else contextlib.nullcontext():
            if session:
                session.close()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._names(name))
            summary = await self._summary("detach", name)
            self._gateway.sessions.discard(name)
        return summary

    async def _summary(self, verb: str, session: str) -> Summary:
        if session in self._gateway.sessions:
            with contextlib.suppress(GatewayLostError):
                return protocol.decode_summary(await self._gateway.call(verb, session=session))
        return Summary()

    def _names(self, session: str) -> str:
        return f"{self._run_dir}/names/{session}"

    async def _use(self, adopted: GatewayProcess | None) -> None:
        """Switch to the `adopted` gateway, or start a new one, and limit its memory."""
        gateway = adopted or GatewayProcess.start(self._run_dir, self._uid, self._note_held)
        await gateway.confine(self._cgroup)
        gateway.on_token_wanted = self._on_token_wanted
        self._gateway = gateway
        self._send_options()
        self._replaced.set()
        self._replaced = asyncio.Event()

    def _send_options(self) -> None:
        self._host_files = _read_host_files()
        self._gateway.tell("apply", options=self._options, host_files=self._host_files)

    def _note_held(self, held: dict[str, int]) -> None:
        """Record each session's memory in the gateway, capped since it can get processes killed."""
        most = self._options.limits.all_buffer_bytes // 2
        self._uncharged.in_gateway = {name: min(size, most) for name, size in held.items()}

    async def _live_gateway(self) -> GatewayProcess:
        if self._gateway.lost.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._replaced.wait(), _RESTART_PATIENCE_S)
        return self._gateway

    async def _supervise(self) -> None:
        pause = 0.0
        async with asyncio.TaskGroup() as restorations:
            while True:
                started = time.monotonic()
                await self._gateway.lost.wait()
                await self._gateway.end()
                self._note_held({})
                log.warning("the network gateway stopped. %s", self._gateway.log_tail())
                if time.monotonic() - started > _STEADY_AFTER_S:
                    pause = 0
                await asyncio.sleep(pause)
                pause = min(2 * pause + 0.1, _LONGEST_PAUSE_S)
                try:
                    await self._use(None)
                except (OSError, UnavailableError) as error:
                    log.error("the network gateway could not be started: %s", error)
                    continue
                for session in self._sessions.values():
                    restorations.create_task(self._restore(session))

    async def _restore(self, session: _Session) -> None:
        try:
            await self._establish(session)
        except (UnavailableError, OSError) as error:
            if session.name in self._sessions:
                log.warning("session %s is without a network: %s", session.name, error)

    async def _follow_host_files(self) -> None:
        """Resend /etc/hosts and resolv.conf as they change, since the gateway cannot see them."""
        while True:
            await asyncio.sleep(_HOST_FILES_POLL_S)
            if _read_host_files() != self._host_files:
                self._send_options()


def _hold(name: str, pid: int) -> _Session:
    try:
        with closing_fd(os.pidfd_open(pid)) as pidfd:
            namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
            return _Session(name, os.dup(pidfd), namespace)
    except (ProcessLookupError, FileNotFoundError):
        raise UnavailableError("The sandbox's first process is gone.") from None


def _read_host_files() -> dict[str, str]:
    texts = dict.fromkeys(_HOST_FILES, "")
    for key, path in _HOST_FILES.items():
        with contextlib.suppress(OSError):
            texts[key] = path.read_text(errors="replace")
    return texts


def _check(options: NetworkOptions) -> None:
    for exception in options.exceptions:
        patterns.parse_exception(exception)
    for resolver in options.resolvers:
        patterns.parse_resolver(resolver)
    for cidr in options.guarded_cidrs:
        patterns.normalise_cidr(cidr)
    if options.upstream_proxy:
        patterns.parse_proxy(options.upstream_proxy)
