"""Each resource has its routes, request bodies and answers in one module or package here."""
