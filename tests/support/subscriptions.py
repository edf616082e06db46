"""Anthropic's and OpenAI's logins, scripted at their real names in the made-up internet.

A refresh token works once. Using it again ends the whole login, and a refresh ends the access token
before it: the strictest that either provider is reported to be.
"""

import base64
import contextlib
import json
import os
import threading
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl

import zstandard
from websockets.frames import Opcode
from websockets.protocol import OPEN, SERVER, Protocol
from websockets.utils import accept_key

from tests.support.models import Reply, Request
from tests.support.network import reply

HOSTS = ("api.anthropic.com", "platform.claude.com", "chatgpt.com", "auth.openai.com")
CLIENTS = {
    "anthropic": "9d1c250a-e61b-44d9-88ed-5944d1962f5e",
    "openai": "app_EMoamEEZ73f0CkXaXp7hrann",
}
LIFETIMES_S = {"anthropic": 8 * 3600, "openai": 10 * 24 * 3600}
SCOPES = ["user:inference", "user:profile", "user:sessions:claude_code"]
WORKSPACE = "5b1e6c1e-0000-4000-8000-00000000a11c"
_ACCOUNT = {"chatgpt_account_id": WORKSPACE, "chatgpt_plan_type": "plus", "chatgpt_user_id": "u-1"}
_PROFILE = {
    "account": {"uuid": "a-1", "email": "zoe@example.com", "email_address": "zoe@example.com"},
    "organization": {"uuid": "o-1", "organization_type": "claude_max"},
}
_WORKSPACES = {
    "accounts": [
        {
            "id": WORKSPACE,
            "plan_type": "plus",
            "workspace_backend_origin": "https://chatgpt.com",
            "account_routing_override": "NO_CONSTRAINT",
        }
    ]
}


@dataclass
class Grant:
    """One login, with its present tokens."""

    provider: str
    access: str = ""
    refresh: str = ""
    is_revoked: bool = False

    def body(self, *, expires_in_s=3600):
        """As the API takes it."""
        return {
            "provider": self.provider,
            "accessToken": self.access,
            "refreshToken": self.refresh,
            "expiresAt": int((time.time() + expires_in_s) * 1000),
            **({"scopes": SCOPES} if self.provider == "anthropic" else {}),
            "account": _ACCOUNT if self.provider == "openai" else {},
        }

    def codex_file(self):
        tokens = {"id_token": _jwt(3600), "access_token": self.access}
        tokens |= {"refresh_token": self.refresh, "account_id": WORKSPACE}
        return json.dumps({"OPENAI_API_KEY": None, "tokens": tokens})


class _Routes(dict):
    """All of ChatGPT's back end needs a token."""

    def __init__(self, routes, other):
        super().__init__(routes)
        self._other = other

    def get(self, path):
        return super().get(path, self._other if path.startswith("/backend-api/") else None)


class Providers:
    def __init__(self, internet):
        self.grants, self.tokens = [], []
        self.refreshes = []
        """The body of each request for a refresh."""
        self.calls = []
        """The headers of each call of a model that had a good token."""
        self.before_refresh = self.after_refresh = self.during_call = lambda: None
        """`before_refresh` may return a status, to fail with."""
        self._owners, self._lock = {}, threading.Lock()
        self._internet = internet
        for host in HOSTS:
            internet.dns.add(host)
        device = {"device_auth_id": "d-1", "user_code": "ABCD-1234", "interval": "1"}
        approval = {"authorization_code": "code", "code_challenge": "c", "code_verifier": "v"}
        self._routes = {
            "/oauth/token": lambda request: self._token(request, "openai"),
            "/v1/oauth/token": lambda request: self._token(request, "anthropic"),
            "/api/accounts/deviceauth/usercode": _fixed(device),
            "/api/accounts/deviceauth/token": _fixed(approval),
            "/api/oauth/profile": self._guarded(_fixed(_PROFILE)),
            "/backend-api/wham/accounts/check": self._guarded(_fixed(_WORKSPACES)),
            "/backend-api/codex/models": self._guarded(_fixed({"models": []})),
            "/backend-api/codex/responses": self._guarded(self._model),
            "/v1/messages": self._guarded(self._model),
        }

    def __enter__(self):
        self._internet.routes = _Routes(self._routes, self._guarded(_fixed({})))
        return self

    def __exit__(self, *_):
        self._internet.routes = {}

    def log_in(self, provider):
        self.grants.append(grant := Grant(provider))
        self._issue(grant)
        return grant

    def _issue(self, grant):
        lifetime = LIFETIMES_S[grant.provider]
        is_openai = grant.provider == "openai"
        grant.access = _jwt(lifetime) if is_openai else f"sk-ant-oat01-{os.urandom(40).hex()}"
        grant.refresh = ("rt_" if is_openai else "sk-ant-ort01-") + os.urandom(40).hex()
        self.tokens += [grant.access, grant.refresh]
        self._owners[grant.refresh] = grant

    def _token(self, request, provider):
        raw = _body(request)
        is_json = "json" in request.headers["Content-Type"]
        asked = json.loads(raw) if is_json else dict(parse_qsl(raw.decode()))
        if asked.get("client_id") != CLIENTS[provider]:
            return _json(request, 400, {"error": "invalid_client"})
        if asked["grant_type"] == "authorization_code":
            return _json(request, 200, _tokens(self.log_in(provider)))
        if asked["grant_type"] != "refresh_token":
            return _json(request, 400, {"error": "unsupported_grant_type"})
        self.refreshes.append(asked)
        if status := self.before_refresh():
            return reply(request, status, b"<html>Try later</html>", "text/html")
        with self._lock:
            grant = self._owners.get(asked["refresh_token"], Grant(provider))
            is_reused = grant.refresh != asked["refresh_token"]
            grant.is_revoked |= is_reused
            if not grant.is_revoked:
                self._issue(grant)
                answer = 200, _tokens(grant)
            elif provider == "anthropic":
                answer = 400, {"error": "invalid_grant"}
            else:
                code = "refresh_token_reused" if is_reused else "refresh_token_invalidated"
                answer = 401, {"error": {"type": "invalid_request_error", "code": code}}
        self.after_refresh()
        return _json(request, *answer)

    def _guarded(self, answer):
        def route(request):
            good = [f"Bearer {each.access}" for each in self.grants if not each.is_revoked]
            if request.headers["Authorization"] in good:
                return answer(request)
            _body(request)
            return _json(request, 401, {"error": {"type": "authentication_error"}})

        return route

    def _model(self, handler):
        self.calls.append(dict(handler.headers))
        if handler.headers["Upgrade"]:
            return self._websocket(handler)
        raw = _body(handler)
        self.during_call()
        if not raw.startswith(b"{"):  # A careless server, which shows the token that it got.
            return reply(handler, 200, handler.headers["Authorization"].encode())
        stream = "".join(
            f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in _events(handler, raw)
        )
        return reply(handler, 200, stream.encode(), "text/event-stream")

    def _websocket(self, handler):
        handler.close_connection = True
        handler.send_response(101)
        handler.send_header("Connection", "Upgrade")
        handler.send_header("Upgrade", "websocket")
        handler.send_header(
            "Sec-WebSocket-Accept", accept_key(handler.headers["Sec-WebSocket-Key"])
        )
        handler.end_headers()
        socket = Protocol(SERVER, state=OPEN)
        while data := handler.rfile.read1():
            socket.receive_data(data)
            for frame in socket.events_received():
                for each in (
                    _events(handler, bytes(frame.data)) if frame.opcode is Opcode.TEXT else ()
                ):
                    socket.send_text(json.dumps(each).encode())
            handler.wfile.write(b"".join(socket.data_to_send()))


def _events(handler, raw):
    """The model answers each `ping-WORD` with `pong-WORD`."""
    word = raw.rpartition(b"ping-")[2].split(b'"')[0].split(b"\\")[0][:20].decode()
    request = Request(handler.path, handler.headers, b'{"model": "m", "input": [], "messages": []}')
    return request.format.stream(request, Reply(f"pong-{word}"), [])


def _tokens(grant):
    tokens = {"access_token": grant.access, "refresh_token": grant.refresh}
    tokens |= {"token_type": "Bearer", "expires_in": LIFETIMES_S[grant.provider]}
    if grant.provider == "openai":
        return tokens | {"id_token": _jwt(3600)}
    return tokens | {"scope": " ".join(SCOPES), **_PROFILE}


def _jwt(lifetime_s):
    claims = {"exp": int(time.time() + lifetime_s), "https://api.openai.com/auth": _ACCOUNT}
    parts = json.dumps({"alg": "RS256"}).encode(), json.dumps(claims).encode(), os.urandom(256)
    return ".".join(base64.urlsafe_b64encode(each).decode().rstrip("=") for each in parts)


def _body(request):
    raw = request.rfile.read(int(request.headers["Content-Length"] or 0))
    if request.headers["Content-Encoding"] == "zstd":
        return zstandard.ZstdDecompressor().decompressobj().decompress(raw)
    return raw


def _fixed(document):
    return lambda request: (_body(request), _json(request, 200, document))


def _json(request, status, document):
    with contextlib.suppress(OSError):
        reply(request, status, json.dumps(document).encode(), "application/json")


def holders(providers, sandbox):
    """List the files and processes of a sandbox that have any of the providers' tokens."""
    places = "/workspace /vercel /tmp /var/tmp /etc /run /proc/[0-9]*/environ /proc/[0-9]*/cmdline"
    search = f"grep -rlsF -D skip -f - {places}"
    return sandbox.run(search, shell=True, sudo=True, stdin="\n".join(providers.tokens)).stdout_text
