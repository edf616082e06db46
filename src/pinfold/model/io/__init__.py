"""This package handles files, byte streams and tar archives, for clients and the server alike."""
