"""Real programs, installed in a running sandbox from the machine's registries, need no settings."""

import dataclasses

import pytest

from pinfold.control.network.host_network import load_host_network, save_host_network
from tests.support.network import Authority
from tests.support.server import Server, running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]

WORDS = "well trusted"
ANSWER = {"statusCode": 200, "body": WORDS, "contentType": "text/html"}
POLICY = {"allow": {"*": [], "brokered.test": [{"response": ANSWER}]}}
URLS = ("https://brokered.test/", "https://localhost:8443/")
"""The first has the sandbox's CA, and the second a company's."""
APT = "sudo apt-get update && sudo apt-get install -y --no-install-recommends"
CHROMIUM = "--headless --no-sandbox --disable-background-networking --user-data-dir=$(mktemp -d)"
FILES = {
    "company.py": f"""
import http.server, ssl
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", "{len(WORDS)}")
        self.end_headers()
        self.wfile.write(b"{WORDS}")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8443), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/leaf.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
""",
    "Get.java": """
class Get {
    public static void main(String[] urls) throws Exception {
        java.net.URI.create(urls[0]).toURL().openStream().transferTo(System.out);
    }
}
""",
    "conda.py": """
import asyncio, rattler, sys
async def install():
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], sys.argv[1:], virtual_packages=machine)
    await rattler.install(records, "/srv/conda", show_progress=False)
asyncio.run(install())
""",
    "get.py": """
import certifi, ssl, sys, urllib.request
context = ssl.create_default_context(cafile=certifi.where())
print(urllib.request.urlopen(sys.argv[1], context=context).read())
""",
    "filtered.js": """
const { useAgent } = require("request-filtering-agent"), url = process.argv[2];
require("https").get(url, { agent: useAgent(url) }, (answer) => answer.pipe(process.stdout));
""",
}
CONDA = "pip install py-rattler && python3 conda.py"
PROGRAMS = {
    "Java from apt": (f"{APT} default-jdk-headless", ["java Get.java"]),
    "Java from conda": (f"{CONDA} openjdk", ["conda/bin/java Get.java"]),
    "Chromium": (
        f"{APT} chromium chromium-headless-shell",
        [f"{name} {CHROMIUM} --dump-dom 2>&1" for name in ("chromium", "chromium-headless-shell")],
    ),
    "certifi": ("python3 -m venv env && env/bin/pip install certifi", ["env/bin/python get.py"]),
    "Ruby": (f"{APT} ruby", ["ruby -rnet/http -e 'puts Net::HTTP.get(URI(ARGV[0]))'"]),
    "Deno and Bun": (
        "npm init -y && npm install deno bun",
        [
            "node_modules/.bin/deno eval 'console.log(await (await fetch(Deno.args[0])).text())'",
            "node_modules/.bin/bun -e 'console.log(await (await fetch(process.argv[1])).text())'",
        ],
    ),
}


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("company"))


@pytest.fixture(scope="module")
def company_server(company):
    with running(Server("[network]")) as server:
        server.cli("setup")
        found = load_host_network(server.home)
        cas = (*found.extra_cas, company.pem)
        save_host_network(server.home, dataclasses.replace(found, extra_cas=cas))
        server.restart()
        yield server.connect()


@pytest.fixture
def box(company_server, company):
    box = company_server.api.create(image="default", timeout=3_000_000, networkPolicy=POLICY)
    box.sh("sudo chmod 777 /srv")
    for name, text in (FILES | {"leaf.pem": company.issue("localhost")}).items():
        box.write(f"/srv/{name}", text.encode())
    yield box
    box.delete()


def install(box, script):
    ran = box.finish(box.start("sh", "-ec", script, cwd="/srv", timeout=1_500_000))
    assert ran.code == 0, ran


def assert_trusted(box, commands, **options):
    for command in commands:
        for url in URLS:
            ran = box.run("sh", "-c", f"{command} {url}", cwd="/srv", **options)
            assert (WORDS in ran.stdout, ran.stderr) == (True, ""), (command, url, ran)


def start_company_server(box):
    box.start("python3", "/srv/company.py")
    box.sh("until nc -z localhost 8443; do sleep 0.1; done")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_trusts_both_cas_also_after_a_fork(box, name):
    script, commands = PROGRAMS[name]
    install(box, script)
    start_company_server(box)
    assert_trusted(box, commands)
    fork = box.fork(live=True)
    start_company_server(fork)
    assert_trusted(fork, commands, sudo=True)
    fork.delete()


def test_a_client_that_refuses_private_addresses_gets_a_public_name(box):
    install(box, "npm init -y && npm install request-filtering-agent")
    assert box.sh(f"node filtered.js {URLS[0]}", cwd="/srv") == WORDS
    assert "is not allowed" in box.run("node", "filtered.js", URLS[1], cwd="/srv").stderr
