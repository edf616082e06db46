"""An OIDC issuer on loopback."""

import http.server
import json
import threading
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

AUDIENCE = "https://pinfold.test"


def new_key(algorithm):
    if algorithm == "RS256":
        return rsa.generate_private_key(65537, 2048)
    return ec.generate_private_key(ec.SECP256R1())


class Issuer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.discovery = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.fetches = 0
        self.answering = threading.Event()
        self.answering.set()
        self.rotate("first")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def rotate(self, key_id, algorithm="RS256"):
        """Publishes a new key, and withdraws the last."""
        self.key_id, self.algorithm, self.key = key_id, algorithm, new_key(algorithm)
        public = jwt.get_algorithm_by_name(algorithm).to_jwk(self.key.public_key(), as_dict=True)
        self.keys = [{**public, "kid": key_id}]

    def token(self, *, key=None, key_id=None, algorithm=None, **changes):
        """A claim that is changed to None is left out."""
        claims = {
            "iss": self.url,
            "aud": AUDIENCE,
            "sub": "repo:acme/web:ref:refs/heads/main",
            "exp": int(time.time()) + 600,
            "repository": "acme/web",
            "ref": "refs/heads/main",
            **changes,
        }
        claims = {name: value for name, value in claims.items() if value is not None}
        key = None if algorithm == "none" else key or self.key
        return jwt.encode(claims, key, algorithm or self.algorithm, {"kid": key_id or self.key_id})

    def rule(self, text):
        return f'[[oidc]]\nissuer = "{self.url}"\naudience = "{AUDIENCE}"\n{text}\n'


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        discovering = self.path == "/.well-known/openid-configuration"
        self.server.fetches += discovering
        self.server.answering.wait()
        body = json.dumps(self.server.discovery if discovering else {"keys": self.server.keys})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
