"""The sites that the clients' cases send sandboxes to."""

import contextlib

from tests.support.api import tar_of

SITES = ("allowed.test", "other.test")


def answering(body):
    def answer(handler):
        handler.send_response(200)
        handler.send_header("Content-Length", str(len(body)))
        handler.end_headers()
        handler.wfile.write(body)

    return answer


@contextlib.contextmanager
def serving_sites(internet):
    for site in SITES:
        internet.dns.add(site)
    internet.routes["/source.tgz"] = answering(tar_of({"README": b"from the tarball"}))
    try:
        yield
    finally:
        internet.routes.clear()
