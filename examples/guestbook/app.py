"""A guestbook on port 8000, which keeps its notes in PostgreSQL."""

import html
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import psycopg

PAGE = """<!doctype html><meta charset="utf-8"><title>Guestbook</title>
<form method="post"><input name="note" aria-label="Note"> <button>Sign</button></form>
<ul>{notes}</ul>
"""


class Guestbook(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        with psycopg.connect() as database:
            rows = database.execute("SELECT note FROM notes ORDER BY id").fetchall()
        page = PAGE.format(notes="".join(f"<li>{html.escape(note)}</li>" for (note,) in rows))
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(page.encode())

    def do_POST(self) -> None:
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        with psycopg.connect() as database:
            for note in form.get("note", ()):
                database.execute("INSERT INTO notes (note) VALUES (%s)", [note])
        self.send_response(HTTPStatus.SEE_OTHER)
        self.send_header("Location", "/")
        self.end_headers()


class Server(ThreadingHTTPServer):
    request_queue_size = 256  # The visits that waited for a wake all arrive at once.


def prepare_database() -> None:
    """PostgreSQL listens a moment before it takes queries, so wait for that before listening."""
    while True:
        try:
            with psycopg.connect() as database:
                database.execute("CREATE TABLE IF NOT EXISTS notes (id serial, note text)")
            return
        except psycopg.OperationalError as error:
            print(error, flush=True)
            time.sleep(0.1)


if __name__ == "__main__":
    prepare_database()
    Server(("127.0.0.1", 8000), Guestbook).serve_forever()
