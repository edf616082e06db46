"""Carries out one step of a build, in a sandbox that exists only for that step."""
