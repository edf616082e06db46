import json
import re

import pytest

from pinfold.control.settings import load_settings
from pinfold.control.settings.listing import list_settings
from pinfold.control.settings.variables import variable_for
from pinfold.model.errors import InvalidRequestError

TEXT = '# café\n[defaults]\ntimeout = "1h30m"\ndisk = "2G"\n[retention]\nsnapshots = "never"\n'


def load(home, content, **variables):
    (home / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(home, variables)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    settings = load(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert (settings.defaults.timeout, settings.defaults.disk) == (5_400_000, 2 << 30)
    assert settings.retention.snapshots == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[server]\nprot = 1", "server.prot is not a setting. Did you mean server.port?"),
        ("port = 1", "Did you mean server.port?"),
        ("[server]\nport = 70000", "server.port: write a whole number from 0 to 65535"),
        ("[server]\nport = true", "server.port: write a whole number"),
        ('[server]\nhost = "0.0.0.0:80"', "server.host: write an address alone"),
        ('[server]\npublic_url = "https://a.test/b"', "with no path or password"),
        ('[server]\ntrusted_proxies = ["*"]', "trusted_proxies.0: write an address or a range"),
        ('[server]\ntrusted_proxies = "::1"', "server.trusted_proxies: write a list"),
        ('[server]\ncertificate = "/a"', "Did you mean tls.certificate?"),
        ('[tls]\nkey = "/a"', "tls: set both certificate and key"),
        ('[tls]\nkey = "a"', "tls.key: write the whole path"),
        ("[tls]\nport = 8443", "until you set certificate and key"),
        ('[previews]\nkey = "/a"\ncertificate = "/a"', "needs a url like"),
        ('[limits]\ntimeout = "0s"', 'limits.timeout: more than "0s"'),
        ('[storage]\ndriver = "zfs"', 'storage.driver: write "auto"'),
        ('[engine]\nkvm = ""', "engine.kvm: write true or false"),
        ("[engine.projects.ci]\nalowed = []", "Did you mean engine.projects.ci.allowed?"),
        ("[oidc]", "[[oidc]]"),
        ("[defaults]\ntimeout = 10m", "line 2, column 13). Write each key once, like"),
        ("[server]\n[server]", "twice (at line 2"),
        pytest.param("a = " + "9" * 9999, "not valid TOML", id="long number"),
        pytest.param("#" * (2 << 20), "larger than 1M", id="huge"),
        pytest.param("a = " + "[" * 9999, "nested too deeply", id="deep"),
        (
            "[defaults]\ntimeout = 600",
            'defaults.timeout: write it in quotes with its unit, like "10m"',
        ),
        ('[limits]\nmemory = "lots"', "limits.memory: 'lots' is not a size"),
        ('[defaults]\ntimeout = "2d"', "defaults.timeout is above limits.timeout"),
        ("[quotas.projects.ci]\nvcpu = 1", "Did you mean quotas.projects.ci.vcpus?"),
        ("[quotas]\nmemory = 8", "quotas.memory: write it in quotes with its unit"),
        ('[quotas.projects."a b"]', "use 1 to 128 letters"),
        ("[server\n", "not valid TOML"),
        ("format = 2", "newer Pinfold"),
        (TEXT.encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(InvalidRequestError, match=re.escape(message)):
        load(tmp_path, content)


@pytest.mark.parametrize(
    "line", [b"a = hunter2", b'a = "hunter2', b'a = "hunter2\xe9"', b"hunter2"]
)
def test_a_line_that_cannot_be_read_is_not_quoted(tmp_path, line):
    with pytest.raises(InvalidRequestError, match="line 2") as raised:
        load(tmp_path, b"\xef\xbb\xbf\n" + line + b"\n")
    assert "hunter2" not in raised.value.message


def test_a_variable_wins_over_the_file_and_leaves_the_rest_of_its_table(tmp_path):
    settings = load(tmp_path, TEXT, PINFOLD_DEFAULTS__TIMEOUT='"2h"\r', PINFOLD_DEFAULTS__DISK="")
    assert (settings.defaults.timeout, settings.defaults.disk) == (7_200_000, 2 << 30)


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("[::1]:80, a.test:1,", ("[::1]:80", "a.test:1")),
        ('["a.test:1"]', ("a.test:1",)),
        ("[]", ()),
    ],
)
def test_a_variable_may_hold_a_list(tmp_path, text, items):
    file = '[network]\nexceptions = ["b.test:2"]'
    assert load(tmp_path, file, PINFOLD_NETWORK__EXCEPTIONS=text).network.exceptions == items


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PINFOLD_SERVER__PROT", "1", "Did you mean PINFOLD_SERVER__PORT?"),
        ("PINFOLD_SERVER__PORT", "http", "PINFOLD_SERVER__PORT: server.port: write a whole number"),
        ("PINFOLD_NETWORK__GUARDED", "[a]", "write a list as a,b"),
        ("PINFOLD_LIMITS__DISK", "1G", "with PINFOLD_LIMITS__DISK: defaults.disk is above"),
        ("PINFOLD_QUOTAS__PROJECTS__CI__VCPUS", "1", "only be set in config.toml"),
    ],
)
def test_a_mistake_in_a_variable_is_named(tmp_path, name, value, message):
    with pytest.raises(InvalidRequestError, match=re.escape(message)):
        load(tmp_path, TEXT, **{name: value})


def test_whatever_is_listed_means_the_same_as_a_variable_and_in_the_file(tmp_path):
    settings = load(
        tmp_path,
        """
        server = { public_url = "https://a.test", trusted_proxies = ["::1", "10.0.0.0/8"] }
        tls = { certificate = "/a", key = "/b" }
        previews = { url = "https://*.b.test", port = 1, certificate = "/a", key = "/b" }
        capacity = { memory = "1.5G", reserve = "1025", processes = 99, wait = "0s" }
        limits.timeout = "1d1m1s1ms"
        quotas = { memory = "1G", drives = "unlimited" }
        retention.history = "never"
        engine = { cgroup_parent = "/c", kvm = false }
        """,
    )
    values = {key: entry.value for key, entry in list_settings(settings, {}).items()}
    assert (values["capacity.memory"], values["limits.timeout"]) == ("1536M", "1d1m1s1ms")
    variables = {variable_for(key): json.dumps(value) for key, value in values.items()}
    assert load(tmp_path, "", **variables).model_dump() == settings.model_dump()
    text = "\n".join(f"{key} = {json.dumps(value)}" for key, value in values.items())
    assert load(tmp_path, text).model_dump() == settings.model_dump()
