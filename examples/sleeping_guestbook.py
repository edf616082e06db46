"""Build an app with PostgreSQL, write a row, and let it fall asleep. Opening its URL wakes it.

python examples/sleeping_guestbook.py
pinfold rm guestbook && pinfold image rm guestbook   # afterwards
"""

import sys
import time
from pathlib import Path

from pinfold import Images, NetworkPolicy, Sandbox

APP = Path(__file__).with_name("guestbook")
PORT = 8000


def main() -> None:
    print("Building", file=sys.stderr)
    Images.build(APP, name="guestbook", network=NetworkPolicy(presets=["apt", "pypi"]))
    sandbox = Sandbox.create("guestbook", image="guestbook", ports=[PORT], idle="10s")

    # They start in this order in every session. SIGINT is PostgreSQL's fast, clean shutdown.
    sandbox.services.add("db", ["postgres"], port=5432, stop_signal="INT")
    sandbox.services.add("web", port=PORT)  # With no command, it is the image's CMD.
    insert = "INSERT INTO notes (note) VALUES ('Written before the nap')"
    sandbox.run(["psql", "-c", insert], check=True)

    print("Waiting for it to fall asleep", file=sys.stderr)
    while (info := sandbox.refresh()).status != "stopped":
        time.sleep(1)
    print(info.stop_reason.message if info.stop_reason else "It has stopped.", file=sys.stderr)
    print(sandbox.url(PORT))


if __name__ == "__main__":
    main()
