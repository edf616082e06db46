"""The built-in images: a Debian layer, a Node layer and an account layer, in that order."""
