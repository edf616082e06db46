"""TLS without a proxy, set up as the manual says."""

import contextlib
import errno
import json
import resource
import socket
import ssl
import subprocess

import pytest

import pinfold
from pinfold.control.settings import Settings
from pinfold.model.errors import PinfoldError
from pinfold.server.previews.listeners import MAX_CONNECTIONS
from pinfold.server.process.certificates import Certificate
from pinfold.server.process.listening import encryption
from tests.support.server import PINFOLD, Server
from tests.system.operations import from_afar
from tests.system.operations.from_afar import ADDRESS, API_NAME, PREVIEW_NAMES, Issuer

URL = f"https://{API_NAME}"


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    config = from_afar.from_the_manual("With TLS", "toml")
    with from_afar.served(config, tmp_path_factory.mktemp("tls")) as server:
        yield server


@pytest.fixture(scope="module")
def sandbox(secure):
    with from_afar.sandbox_with_site(secure, URL) as made:
        yield made


def presented(server, name, port):
    connection = socket.create_connection((ADDRESS, port))
    with server.issuer.context.wrap_socket(connection, server_hostname=name) as secured:
        return secured.getpeercert(binary_form=True)


def test_commands_files_and_terminals_work(secure, sandbox):
    from_afar.check_streaming(sandbox)
    from_afar.check_transfer(sandbox, 4 << 20)
    from_afar.check_terminal(secure, sandbox, URL)


def test_previews_work(secure, sandbox):
    from_afar.check_preview(secure, sandbox)


def test_plain_http_stays_on_loopback_for_the_machines_own_clients(secure, sandbox):
    assert sandbox.name in secure.cli("ls").stdout
    ticket = secure.api.post(f"/v2/sandboxes/sessions/{sandbox.info.session_id}/interactive", {})
    assert ticket["url"].startswith("ws://127.0.0.1:7466/")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((ADDRESS, 7466))
    for port in (443, 8443):
        with socket.create_connection((ADDRESS, port)) as plain:
            plain.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
            with contextlib.suppress(ConnectionResetError):
                assert not plain.recv(100).startswith(b"HTTP")


@pytest.mark.parametrize("port", [443, 8443])
def test_nothing_older_than_tls_1_2_is_spoken(secure, port):
    def connects(version):
        argv = ["openssl", "s_client", "-connect", f"{ADDRESS}:{port}", version]
        argv += ["-cipher", "DEFAULT@SECLEVEL=0"]
        return not subprocess.run(argv, input=b"", capture_output=True).returncode

    assert [connects("-tls1_1"), connects("-tls1_2")] == [False, True]


def test_no_proxy_is_believed_unless_it_is_named(secure):
    assert from_afar.recorded_address(secure, secure.api.http, secure.url, "a") == "127.0.0.1"


def test_a_private_ca_is_trusted_only_once_it_is_named(secure, tmp_path):
    def login(**variables):
        env = secure.env | {"XDG_CONFIG_HOME": str(tmp_path), **variables}
        argv = [*PINFOLD, "login", "https://localhost"]
        return subprocess.run(argv, env=env, input=secure.token, capture_output=True, text=True)

    assert "set PINFOLD_CA_FILE" in login().stderr
    assert "holds no certificate" in login(PINFOLD_CA_FILE=__file__).stderr
    assert "Logged in" in login(PINFOLD_CA_FILE=str(secure.issuer.path)).stdout


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"https://{ADDRESS}", "certificate was refused"),
        ("https://localhost:7466", "not speak TLS"),
    ],
)
async def test_both_clients_say_why_they_will_not_connect(secure, url, cause):
    client = pinfold.Client(url=url, token=secure.token)
    with pytest.raises(pinfold.UnavailableError, match=cause):
        pinfold.Images.list(client=client)
    with pytest.raises(pinfold.UnavailableError, match=cause):
        await pinfold.AsyncImages.list(client=client)


@pytest.mark.parametrize(
    ("stem", "names", "port"),
    [("api", (API_NAME, "localhost"), 443), ("previews", (PREVIEW_NAMES,), 8443)],
)
def test_a_renewal_is_taken_up_and_half_of_one_is_not(secure, stem, names, port):
    name, key = names[0].replace("*", "a"), secure.issuer.directory / f"{stem}.key"
    renewed = secure.issuer.issue(stem, *names)
    assert presented(secure, name, port) == renewed
    next_one = secure.issuer.issue(stem, *names)
    its_key = key.read_bytes()
    key.write_bytes(its_key[:60])
    assert presented(secure, name, port) == renewed
    assert "the earlier certificate stays in use" in secure.log()
    key.write_bytes(its_key)
    assert presented(secure, name, port) == next_one


def test_a_renewal_that_could_not_be_read_at_first_is_taken_up_later(tmp_path, monkeypatch):
    issuer = Issuer(tmp_path)
    context = Certificate("tls", tmp_path / "api.crt", tmp_path / "api.key").context

    def shake_hands():
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = issuer.context.wrap_bio(down, up, server_hostname=API_NAME)
        for side in (client, context.wrap_bio(up, down, server_side=True), client):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return client.getpeercert(binary_form=True)

    renewed = issuer.issue("api", API_NAME)

    def out_of_descriptors(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    # Not by lowering the real limit, which would break this process's other threads.
    with monkeypatch.context() as patch:
        patch.setattr(ssl.SSLContext, "load_cert_chain", out_of_descriptors)
        assert shake_hands() != renewed
    assert shake_hands() == renewed


def test_a_restart_that_could_not_finish_leaves_the_server_running(secure):
    secure.env["PINFOLD_TLS__KEY"] = "/absent.key"
    said = secure.cli("server", "restart", check=False).stderr
    del secure.env["PINFOLD_TLS__KEY"]
    assert "tls.key is /absent.key: No such file" in said
    assert secure.browser.get(f"{URL}/health").is_success


@pytest.mark.slow
def test_silent_visitors_cannot_shut_others_out_of_previews(secure, sandbox):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        address, count = (ADDRESS, 8443), MAX_CONNECTIONS + 10
        silent = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(count)]
        from_afar.check_preview(secure, sandbox)
        assert silent[0].recv(1) == b""


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        ("api.crt", "previews.key", "tls.key .* not the key of the first certificate"),
        ("api.key", "api.crt", "tls.certificate .* holds no certificate"),
        ("api.crt", "locked.key", "tls.key .* has a passphrase"),
        ("api.crt", ".", "tls.key .* must be a file"),
    ],
)
def test_files_that_will_not_do_are_named(tmp_path, certificate, key, cause):
    Issuer(tmp_path)
    lock = [
        "openssl",
        "pkey",
        "-in",
        "api.key",
        "-aes128",
        "-passout",
        "pass:a",
        "-out",
        "locked.key",
    ]
    subprocess.run(lock, cwd=tmp_path, check=True)
    tls = {"certificate": tmp_path / certificate, "key": tmp_path / key}
    with pytest.raises(PinfoldError, match=cause):
        encryption(Settings.model_validate({"tls": tls}))


@pytest.mark.parametrize("section", ["server", "previews"])
def test_plain_http_beyond_loopback_must_be_allowed(section):
    document = {"server": {}, "previews": {"url": "https://*.a.test"}}
    document[section]["host"] = "0.0.0.0"
    with pytest.raises(PinfoldError, match=f"{section}.host .* unencrypted.*--allow-plain-http"):
        encryption(Settings.model_validate(document))
    document["server"]["allow_plain_http"] = True
    assert encryption(Settings.model_validate(document)) == {}


@pytest.mark.slow
def test_serve_has_a_flag_for_plain_http(secure):
    other = Server()
    other.env["PINFOLD_SERVER__HOST"] = ADDRESS
    assert "unencrypted" in other.cli("serve", check=False, timeout=120).stderr
    with subprocess.Popen([*PINFOLD, "serve", "--allow-plain-http"], env=other.env) as serving:
        try:
            assert other.connect().api.get("/health")["status"] == "ok"
            assert other.url.startswith(f"http://{ADDRESS}:")
        finally:
            serving.terminate()
    other.remove()


@pytest.mark.slow
def test_doctor_tells_of_a_certificates_end(tmp_path):
    issuer = Issuer(tmp_path)
    idle = Server(f'[tls]\ncertificate = "{tmp_path}/api.crt"\nkey = "{tmp_path}/api.key"')
    verdicts = []
    for days in (90, 0.1, -1):
        issuer.issue("api", API_NAME, days=days)
        checks = json.loads(idle.cli("doctor", "--json", check=False).stdout)
        verdicts += [(each["ok"], each["required"]) for each in checks if each["name"] == "tls"]
    idle.remove()
    assert verdicts == [(True, True), (False, False), (False, True)]
