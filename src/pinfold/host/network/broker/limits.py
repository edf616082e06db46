"""These are all the limits of the broker. Sizes are in bytes and times in seconds."""

HEAD_SIZE = 64 * 1024
"""The largest size of a request line or status line with its headers, and of trailers."""
HEADER_COUNT = 200
PARAMETER_COUNT = 1000
"""The most parameters in a query that a rule has to examine."""

HANDSHAKE_TIME = 15.0
HEAD_TIME = 120.0
"""The wait for the next HTTP/1 request's whole head, and so the life of an unused connection."""
IDLE_TIME = 900.0
"""The longest silence on a client's connection. A model may think for ten minutes."""
LINGER_TIME = 5.0
"""How long to discard an unwanted request body, so that no reset destroys the answer."""

STREAMS = 100
"""The most streams on one HTTP/2 client connection. Each may need its own HTTP/1 connection."""
STREAM_WINDOW = 256 * 1024
CONNECTION_WINDOW = 512 * 1024
TLS_CONNECTIONS = 256
"""The most TLS connections that one session can have brokered at once. More wait."""
WIRE_MEMORY = 16 * 1024
TLS_MEMORY = 96 * 1024
STREAM_MEMORY = 16 * 1024
HEADER_MEMORY = 256
"""The memory charged for a connection, a TLS connection, a stream and a header, besides data."""
FRAME_SIZE = 64 * 1024
RESET_BURST = 200
RESETS_PER_SECOND = 20

TURN_TIME = 0.002
"""How long a connection keeps the event loop before it lets the others run."""
CACHED_LEAVES = 64

SHORTEST_SECRET = 6
"""The shortest secret that is masked. Shorter ones occur by chance in innocent responses."""
HOLD_TIME = 0.1
"""How long a stream must pause before its last bytes are compared with the start of a secret."""
FREE_EXPANSION = 64 * 1024 * 1024
EXPANSION_RATIO = 200
"""A compressed response may decode to `FREE_EXPANSION` plus this many times its size."""
LFS_REPLY_SIZE = 1024 * 1024
"""The largest Git LFS batch reply. One of the usual 100 objects takes a tenth of that."""
LFS_ORIGINS = 16
"""How many other hosts the Git LFS transfers of one connection may go to."""

RULE_HEADERS = 32
RULE_HEADER_NAME = 256
RULE_HEADER_VALUE = 8 * 1024
RULE_HEADERS_SIZE = 32 * 1024
RULE_MATCHERS = 32
"""The most methods, query parameters or headers that one rule may match on."""
RULE_TEXT = 2048
"""The longest matcher or URL in a rule."""
REGEX_MEMORY = 256 * 1024
REGEX_INSTRUCTIONS = 2000
REPLY_SIZE = 64 * 1024
