"""The part of the gateway that speaks HTTP, and adds secrets that the sandbox never sees.

`http1` and `http2` turn either protocol into the plain `messages`, and back. No byte of a
client's framing reaches a server. Between the two sides `exchange` applies the rules, and
`redaction` takes the secrets out of whatever returns.
"""

from pinfold.host.network.broker.authority import new_authority
from pinfold.host.network.broker.checks import check_rule
from pinfold.host.network.broker.forwarding import new_signing_key, public_jwks
from pinfold.host.network.broker.serving import Broker
from pinfold.host.network.broker.wire import Meter

__all__ = ["Broker", "Meter", "check_rule", "new_authority", "new_signing_key", "public_jwks"]
