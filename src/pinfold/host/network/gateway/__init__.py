"""The unprivileged process that serves every session's sockets. All that it reads is hostile."""
