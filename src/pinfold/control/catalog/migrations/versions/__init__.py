"""This package has one migration for each format of the catalog."""
