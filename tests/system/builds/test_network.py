"""A build keeps to its policy, and neither a secret nor the sandbox's trust reaches an image."""

import base64
import contextlib
import functools
import io
import json
import tarfile
import threading
from pathlib import Path

import pytest

import pinfold
from pinfold import NetworkPolicy, Secret
from pinfold.model.egress.places import NAMESERVER
from tests.support import oci
from tests.support.builds import Project
from tests.support.network import OTHER_PUBLIC, PRIVATE, PROXY_URL, Internet, relay, reply
from tests.support.online import online_server
from tests.support.probes import ALLOWED, DENIED, files_with
from tests.support.server import eventually

MOUNTED, BROKERED = "mounted-81f3c0d2", "brokered-4e07a9b1"


@pytest.fixture(scope="module")
def _online():
    with contextlib.ExitStack() as stack:
        internet = stack.enter_context(Internet())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SSL_CERT_FILE", str(internet.ca.path))
            server = stack.enter_context(online_server(internet=internet))
        server.internet.dns.add(ALLOWED)
        server.internet.dns.add(DENIED, OTHER_PUBLIC)
        yield server


@pytest.fixture
def outgoing(_online, tmp_path):
    with _online.internet.host.entered():
        _online.internet.forget()
        yield Project(_online, tmp_path)


def test_a_step_reaches_only_what_the_policy_allows(outgoing):
    steps = f"RUN wget -qO- http://{ALLOWED}/\nRUN wget -qO- http://{DENIED}/"
    process = outgoing.start_cli(steps, "--allow", ALLOWED)
    assert f"To permit that, add --allow {DENIED}" in process.communicate()[1]
    assert [each["headers"]["host"] for each in outgoing.server.internet.requests] == [ALLOWED]
    outgoing.build(network=NetworkPolicy(domains=[ALLOWED, DENIED]))
    assert len(outgoing.ran) == 1


def test_no_secret_and_no_trust_is_kept_anywhere(outgoing):
    server = outgoing.server
    mount = "RUN --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY"
    steps = f"{mount} test $(cat /run/secrets/key) = $KEY && echo ${{#KEY}} > /length"
    brokered = [Secret.header(ALLOWED, "Authorization", BROKERED)]
    image = outgoing.build(steps, build_secrets={"key": MOUNTED}, secrets=brokered)
    assert outgoing.sh("cat /length") == f"{len(MOUNTED)}\n"
    failing = f"{steps} && false"
    with pytest.raises(pinfold.BuildError):
        outgoing.build(failing, name="failing", build_secrets={"key": MOUNTED}, secrets=brokered)

    home = Path(f"/proc/{server.pid}/root{server.home}")
    rootfs = home / "images" / image.digest.replace(":", "/")
    spellings = MOUNTED, BROKERED, base64.b64encode(MOUNTED.encode()).decode()
    assert files_with(home, *spellings) + files_with(rootfs, *spellings) == []
    assert MOUNTED not in json.dumps(
        [each.raw for each in pinfold.Audit.list(client=outgoing.client)]
    )
    for place in (rootfs, home / "volumes"):
        assert files_with(place, f"nameserver {NAMESERVER}", "BEGIN CERTIFICATE") == []
    assert files_with(rootfs, "root:x:0:0")

    outgoing.build(steps, build_secrets={"key": "another value"}, secrets=brokered)
    assert outgoing.ran == []
    outgoing.build(steps, secrets=brokered)
    assert len(outgoing.ran) == 1


def _answer(request, status, **headers):
    request.send_response(status)
    for name, value in {"Content-Length": "0", **headers}.items():
        request.send_header(name, value)
    request.end_headers()


def test_a_registry_may_keep_its_layers_on_another_public_host(outgoing, monkeypatch):
    archive = oci.busybox_archive(files={"/pulled": "yes"})
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}
    routes = {}
    for name, content in files.items():
        routes[f"/{name}"] = functools.partial(reply, status=200, body=content)
        moved = functools.partial(_answer, status=307, Location=f"https://{DENIED}/{name}")
        routes[f"/v2/base/{name.replace('sha256/', 'sha256:')}"] = moved
    (manifest,) = json.loads(files["index.json"])["manifests"]
    body = files["blobs/" + manifest["digest"].replace(":", "/")]
    served = functools.partial(reply, status=200, body=body, kind=manifest["mediaType"])
    monkeypatch.setattr(outgoing.server.internet, "routes", routes)
    routes["/v2/base/manifests/1"] = served
    text = f"FROM {ALLOWED}/base:1"
    with pytest.raises(pinfold.InvalidRequestError, match="policy denies"):
        outgoing.build(text, network=NetworkPolicy(domains=["*"], denied_cidrs=[OTHER_PUBLIC]))
    outgoing.build(text, network=NetworkPolicy(domains=[ALLOWED]))
    assert outgoing.sh("cat /pulled") == "yes"


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (307, {"Location": f"http://{PRIVATE}/"}),
        (401, {"WWW-Authenticate": f'Bearer realm="https://{PRIVATE}/token"'}),
    ],
    ids=["redirect", "realm"],
)
def test_a_registry_cannot_lead_a_pull_to_a_private_address(outgoing, monkeypatch, status, headers):
    internet = outgoing.server.internet
    monkeypatch.setitem(internet.routes, "/v2/", lambda each: _answer(each, status, **headers))
    with pytest.raises(pinfold.PinfoldError) as refused:
        outgoing.build(f"FROM {ALLOWED}/absent:1", network=NetworkPolicy(domains=[ALLOWED]))
    assert internet.arrivals
    assert PRIVATE not in dict(internet.arrivals)
    assert "private address" in refused.value.message


def test_a_build_that_is_killed_in_its_pull_leaves_nothing_in_the_gateway(outgoing, monkeypatch):
    asked, dropped = threading.Event(), threading.Event()

    def hang(request):
        asked.set()
        with contextlib.suppress(OSError):
            request.rfile.read(1)
        dropped.set()

    monkeypatch.setitem(outgoing.server.internet.routes, "/v2/", hang)
    with outgoing.start_cli(f"COPY --from={ALLOWED}/slow:1 /a /", "--allow", ALLOWED) as process:
        assert asked.wait(60)
        process.kill()
    assert dropped.wait(60)
    eventually(lambda: not [*(outgoing.server.home / "run/network/names").glob("registry_*")])


def _transfers(server):
    """A project's pull and its push, each as a function of the reference."""
    client = pinfold.Client(url=server.url, token=server.token_for("tenant"))
    pinfold.Images.import_archive(io.BytesIO(oci.busybox_archive()), name="own", client=client)
    pull, push = pinfold.Images.pull, functools.partial(pinfold.Images.push, "own")
    return [functools.partial(each, client=client) for each in (pull, push)]


def test_only_an_operator_pulls_from_or_pushes_to_a_private_address(outgoing, monkeypatch):
    internet = outgoing.server.internet
    internet.dns.add("inside.test", PRIVATE)
    monkeypatch.setitem(
        internet.routes, "/v2/", lambda each: _answer(each, 307, Location=f"http://{PRIVATE}/")
    )
    for transfer in _transfers(outgoing.server):
        for host in (PRIVATE, "inside.test", ALLOWED):
            with pytest.raises(pinfold.InvalidRequestError, match="private address"):
                transfer(f"{host}/app:1")
    assert PRIVATE not in dict(internet.arrivals)
    with pytest.raises(pinfold.PinfoldError):
        pinfold.Images.pull(f"{PRIVATE}/app:1", client=outgoing.client)
    assert PRIVATE in dict(internet.arrivals)


def test_a_project_is_told_at_once_of_a_registry_that_is_not_there(outgoing):
    for transfer in _transfers(outgoing.server):
        with pytest.raises(pinfold.InvalidRequestError, match="connection refused"):
            transfer(f"{ALLOWED}:444/app:1")
        with pytest.raises(pinfold.InvalidRequestError, match="no such host"):
            transfer("absent.test/app:1")


def test_a_name_in_the_hosts_file_is_left_to_the_gateway(outgoing, monkeypatch):
    internet = outgoing.server.internet
    internet.dns.add("localhost", PRIVATE)
    monkeypatch.setitem(
        internet.routes, "/v2/", lambda each: _answer(each, 307, Location="http://localhost/")
    )
    with pytest.raises(pinfold.InvalidRequestError, match="localhost leads to a private"):
        outgoing.build(f"FROM {ALLOWED}/absent:1", network=NetworkPolicy(domains=[ALLOWED]))


@pytest.mark.parametrize(
    ("config", "proxy", "host"),
    [('exceptions = ["inside.test:5443"]', None, "inside.test"), ("", PROXY_URL, ALLOWED)],
    ids=["excepted", "proxied"],
)
def test_a_project_pushes_and_builds_through_the_gateway(
    tmp_path, monkeypatch, config, proxy, host
):
    with contextlib.ExitStack() as stack:
        internet = stack.enter_context(Internet())
        monkeypatch.setenv("SSL_CERT_FILE", str(internet.ca.path))
        server = stack.enter_context(online_server(config, internet=internet, proxy=proxy))
        with internet.far.entered():
            registry = stack.enter_context(oci.registry(relative_urls=True))

        def in_front(peer):
            with internet.far.socket() as behind:
                behind.connect(("127.0.0.1", int(registry.address.partition(":")[2])))
                relay(peer, behind)

        internet.serve(5443, in_front, tls=True)
        internet.dns.add(ALLOWED)
        internet.dns.add("inside.test", PRIVATE)
        stack.enter_context(internet.host.entered())
        _, push = _transfers(server)
        push(reference := f"{host}:5443/app:1")
        project = Project(server, tmp_path)
        project.build(f"FROM {reference}", network=NetworkPolicy(domains=[host]))
        assert project.sh("echo pulled") == "pulled\n"
        assert bool(internet.tunnels) == bool(proxy)


def test_a_project_uses_a_registry_on_loopback_only_if_it_is_listed(start_server):
    with oci.registry() as listed, oci.registry() as private:
        hidden = private.push(oci.busybox_archive(), "app:1")
        server = start_server(f'[images]\ninsecure_registries = ["{listed.address}"]')
        for transfer in reversed(_transfers(server)):
            transfer(f"{listed.address}/app:1")
            with pytest.raises(pinfold.InvalidRequestError, match="insecure_registries"):
                transfer(hidden)


def test_a_pull_does_not_pass_by_a_rule_that_answers_for_the_registry(outgoing):
    policy = NetworkPolicy.from_api({"allow": {ALLOWED: [{"response": {"statusCode": 403}}]}})
    with pytest.raises(pinfold.InvalidRequestError, match="answers or forwards"):
        outgoing.build(f"FROM {ALLOWED}/absent:1", network=policy)
    assert not outgoing.server.internet.arrivals


def test_a_dockerfile_pulls_only_what_its_policy_and_the_operator_allow(start_server, tmp_path):
    with oci.registry() as listed, oci.registry() as private:
        archive = oci.busybox_archive(files={"/pulled": "yes"})
        wanted, hidden = listed.push(archive, "base:1"), private.push(archive, "base:1")
        server = start_server(f'[images]\ninsecure_registries = ["{listed.address}"]\n[network]')
        project = Project(server, tmp_path)
        for network in (
            NetworkPolicy.from_api({"mode": "deny-all"}),
            NetworkPolicy(domains=[ALLOWED]),
            NetworkPolicy(domains=["*"], denied_cidrs=["127.0.0.0/8"]),
        ):
            with pytest.raises(pinfold.InvalidRequestError, match=r"line 1.*network policy"):
                project.build(f"FROM {wanted}", network=network)
        for text in (f"FROM {hidden}", f"FROM tiny\nCOPY --from={hidden} /pulled /"):
            with pytest.raises(pinfold.InvalidRequestError, match="loopback"):
                project.build(text)
        project.build(f"FROM tiny\nCOPY --from={wanted} /pulled /")
        assert project.sh("cat /pulled") == "yes"
    project.build(f"FROM {wanted}", network=NetworkPolicy.from_api({"mode": "deny-all"}))
