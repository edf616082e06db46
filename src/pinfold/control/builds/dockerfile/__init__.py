"""This package reads the Dockerfile language, and turns a Dockerfile into a plan of plain data."""
