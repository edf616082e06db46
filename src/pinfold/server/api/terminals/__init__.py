"""These routes start terminals and connect clients to them."""
