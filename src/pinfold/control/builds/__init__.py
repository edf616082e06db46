"""This package builds images from Dockerfiles."""
