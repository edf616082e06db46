"""Provides sandboxes' base filesystems: built here, pulled from a registry or read from a tar.

This file imports nothing, since each confined job in `jobs` pays for whatever it does.
"""
