"""This package opens terminals in a sandbox and attaches to them."""
