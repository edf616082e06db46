"""Events tell clients what has happened, once it is in the catalog."""
