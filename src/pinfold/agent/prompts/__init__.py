"""This package composes what the model is told."""
