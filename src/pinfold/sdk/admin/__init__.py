"""This package covers the server itself: its tokens, events, audit log, engines and capacity."""
