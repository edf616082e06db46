"""This module trades a refresh token for new tokens, at its provider's fixed OAuth endpoint."""

import dataclasses
import http.client
import json
import re
import socket
import ssl
from importlib.metadata import version
from typing import Any

from pinfold.host.network.broker import verifying_context
from pinfold.model.egress.subscriptions import ISSUERS, Login, claims_of
from pinfold.model.units import DAY_MS, MIB, SECOND_MS, now_ms

TOKEN_PATTERN = r"[!-~]{16,16384}"
_HANDSHAKE_S = 30
_ANSWER_S = 120
"""The answer may be the only copy of the login, so this outlasts a front end's own time limit."""
_SHORTEST_LIFETIME_S, _USUAL_LIFETIME_S = 60, 3600
_LONGEST_LIFETIME_MS = 3650 * DAY_MS
_FINAL_CODES = (
    "invalid_grant",
    *("refresh_token_expired", "refresh_token_invalidated", "refresh_token_reused"),
)


class RefreshError(Exception):
    """A refresh failed. The text is shown in sandboxes, so it quotes nothing of the answer."""


class LoginEndedError(RefreshError):
    """The provider will never accept the refresh token again."""


def refresh(login: Login, connection: socket.socket, extra_ca_pem: str) -> Login:
    """Return the login with its new tokens. This blocks, and closes the plain `connection`."""
    status, answer = _post(login, connection, extra_ca_pem)
    if status == 200 and _is_token(access_token := answer.get("access_token")):
        # A provider that does not rotate its refresh tokens sends none.
        rotated = answer.get("refresh_token")
        return dataclasses.replace(
            login,
            access_token=str(access_token),
            refresh_token=str(rotated) if _is_token(rotated) else login.refresh_token,
            expires_at=_expiry(answer),
        )
    error = answer.get("error")
    code = error.get("code") if isinstance(error, dict) else error
    # A proxy or a front end may answer 401 too, but with a page instead of JSON.
    if (status == 401 and answer) or (status in (400, 403) and code in _FINAL_CODES):
        raise LoginEndedError
    raise RefreshError("its answer has no token" if status == 200 else f"it answered {status}")


def _post(login: Login, plain: socket.socket, extra_ca_pem: str) -> tuple[int, dict[str, Any]]:
    issuer = ISSUERS[login.provider]
    grant = {"grant_type": "refresh_token", "refresh_token": login.refresh_token}
    grant |= {"client_id": issuer.client_id}
    grant |= {"scope": " ".join(login.scopes)} if login.scopes else {}
    headers = {"Content-Type": "application/json", "User-Agent": f"pinfold/{version('pinfold')}"}
    trust = verifying_context(extra_ca_pem, http2=False)
    client = http.client.HTTPSConnection(issuer.token_host, context=trust)
    try:
        with plain:
            plain.settimeout(_HANDSHAKE_S)
            client.sock = trust.wrap_socket(plain, server_hostname=issuer.token_host)
        client.sock.settimeout(_ANSWER_S)
        client.request("POST", issuer.token_path, json.dumps(grant), headers)
        with client.getresponse() as response:
            status, body = response.status, response.read(MIB)
    except ssl.SSLCertVerificationError as error:
        raise RefreshError(f"its certificate did not verify: {error.verify_message}") from None
    except (OSError, http.client.HTTPException):
        raise RefreshError("the connection broke or fell silent") from None
    finally:
        client.close()
    try:
        answer = json.loads(body)
    except (ValueError, RecursionError):
        answer = None
    return status, answer if isinstance(answer, dict) else {}


def _is_token(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(TOKEN_PATTERN, value) is not None


def _expiry(answer: dict[str, Any]) -> int:
    """Prefer the stated lifetime to the token's own expiry, which is by another machine's clock."""
    now, lifetime = now_ms(), answer.get("expires_in")
    if not isinstance(lifetime, int):
        expiry = claims_of(answer["access_token"]).get("exp")
        lifetime = expiry - now // SECOND_MS if isinstance(expiry, int) else _USUAL_LIFETIME_S
    return now + min(max(lifetime, _SHORTEST_LIFETIME_S) * SECOND_MS, _LONGEST_LIFETIME_MS)
