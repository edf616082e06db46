"""The broker is the part of the gateway that speaks HTTP, and adds secrets for the sandbox.

`serving` takes a connection. `http1` and `http2` turn either protocol into the plain `messages`,
and back, so no byte of a client's framing reaches a server. Between the two sides `exchange`
applies the `rules`, and `responses` and `redaction` take the secrets out of whatever returns.
"""

from pinfold.host.network.broker.keys import (
    new_authority,
    new_signing_key,
    public_jwks,
    verifying_context,
)
from pinfold.host.network.broker.rules import check_rule

__all__ = ["check_rule", "new_authority", "new_signing_key", "public_jwks", "verifying_context"]
