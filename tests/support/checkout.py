"""Where the checkout is, so that no test depends on how deep its own file lies."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
