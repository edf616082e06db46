"""This package asks about the server itself: its tokens, events, engines and capacity."""
