"""Tokens: making them, recognising them, and ending them."""

from pinfold.control.tokens.leases import Lease
from pinfold.control.tokens.logins import CODE_PREFIX
from pinfold.control.tokens.minting import Grant
from pinfold.control.tokens.registry import Tokens
from pinfold.model.tokens import Caller

__all__ = ["CODE_PREFIX", "Caller", "Grant", "Lease", "Tokens"]
