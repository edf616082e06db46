"""This package runs sandboxes on one machine: its engines, storage, images and network."""
