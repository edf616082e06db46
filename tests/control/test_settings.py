import re
from pathlib import Path

import pytest

from pinfold.control.settings import Settings, load_settings
from pinfold.model.errors import InvalidRequestError

TEXT = '# café\n[defaults]\ntimeout = "1h30m"\ndisk = "2G"\n[retention]\nsnapshots = "never"\n'


def load(home, content):
    (home / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(home)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    settings = load(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert (settings.defaults.timeout, settings.defaults.disk) == (5_400_000, 2 << 30)
    assert settings.retention.snapshots == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[server]\nprot = 1", "server.prot is not a setting. Did you mean server.port?"),
        ("port = 1", "Did you mean server.port?"),
        ("[server]\nport = 70000", "server.port"),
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


def test_every_setting_is_documented():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    keys = [f"{name}.{key}" for name, part in Settings() if name != "format" for key, _ in part]
    assert [key for key in keys if f"`{key}`" not in manual] == []
