"""Every route is built from these parts: its declaration, caller, fields, answer and errors."""
