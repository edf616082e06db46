"""An engine isolates a session, in a container or in a microVM."""
