"""A session is one boot of a sandbox. This package starts, finds and stops them."""
