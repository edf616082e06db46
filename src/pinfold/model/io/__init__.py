"""Files, byte streams and tar archives, as clients and the server both handle them."""
