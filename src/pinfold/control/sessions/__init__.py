"""A session is one boot of a sandbox. This package starts, watches and stops them."""
