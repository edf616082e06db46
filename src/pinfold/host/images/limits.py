"""These constants limit what one image may cost, besides the store's `max_bytes`."""

from pinfold.model.units import KIB, MIB

MAX_LAYERS = 256
MAX_ENTRIES = 1_000_000
"""The limit on the entries of all layers together, counting directories that are only implied."""
MAX_PATH_BYTES = 256 * MIB
"""The limit on the total length of paths looked up in unpacking. It bounds time and memory."""
MAX_ARCHIVE_ENTRIES = 4096
MAX_DOCUMENT_BYTES = 4 * MIB
"""The limit on the size of an index, a manifest or a configuration."""
MAX_INDEX_DEPTH = 4
MAX_MANIFESTS = 32
"""The limit on the indexes and manifests that are read to find the image."""
MAX_ENV_BYTES = 128 * KIB
