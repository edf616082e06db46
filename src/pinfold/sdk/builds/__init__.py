"""Builds images from Dockerfiles, and sends the files that a build reads."""
