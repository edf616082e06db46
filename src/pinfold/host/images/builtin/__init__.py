"""Builds the built-in images, from layers of Debian, gh and pnpm, Node, and an account."""
