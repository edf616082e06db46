"""These programs are sent to the sandbox as text, and run there on Python 3.9 or later.

Each call is a command that runs `caller`. It talks to a `keeper`, which stays, and which runs
`kernel` and speaks Jupyter's protocol to it. They import nothing of Pinfold, nor one another.
"""
