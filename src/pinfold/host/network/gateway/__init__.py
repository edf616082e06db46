"""The gateway is the unprivileged process that carries every session's traffic.

All that it reads is hostile. `service` takes the server's requests, and `session` accepts a
sandbox's connections. Each is a `flow`: its `greeting` is read, judged by the `policy` and the
`guard`, and then connected by the `dialer`.
"""
