"""This package chooses a server and sends it requests, for the sync and the async client."""
