"""The home keeps what `pinfold setup` found out about the machine's proxy, CAs and mirrors."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import TypeAdapter

from pinfold.control.vault import Vault, WrongKeyError
from pinfold.model.egress.policy import HostNetwork, Mirror, MirrorKind
from pinfold.model.errors import UnavailableError
from pinfold.model.io.durable import write_durably

FORMAT = 1
_SHAPE = TypeAdapter(HostNetwork)


def load_host_network(home: Path) -> HostNetwork:
    path = home / "network.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored.pop("format") > FORMAT:
            raise UnavailableError(f"{path} is from a newer Pinfold. Upgrade.")
        return _with_secrets(_SHAPE.validate_python(stored), Vault(home).open)
    except FileNotFoundError:
        return HostNetwork()
    except WrongKeyError:
        raise UnavailableError(
            f"{path} cannot be decrypted, since keys/secrets.key was lost or replaced. Put the "
            "earlier key beside it, as keys/secrets.old.key. Or delete network.json, then run "
            "`pinfold setup`."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise UnavailableError(f"{path} is damaged. Delete it, then run `pinfold setup`.") from None


def save_host_network(home: Path, found: HostNetwork) -> None:
    stored = _SHAPE.dump_python(_with_secrets(found, Vault(home).seal))
    write_durably(
        home / "network.json", json.dumps({"format": FORMAT, **stored}, indent=2).encode()
    )


def mirror_urls(found: HostNetwork, *kinds: MirrorKind) -> list[str]:
    return [mirror.url for mirror in found.mirrors if mirror.kind in kinds]


def mirror_variables(found: HostNetwork) -> dict[str, str]:
    """Return the environment that points pip, uv and npm at the mirrors."""
    index, extra = (" ".join(mirror_urls(found, kind)) for kind in ("pip", "pip-extra"))
    plain = [url for url in mirror_urls(found, "pip", "pip-extra") if url.startswith("http:")]
    variables = {
        "PIP_INDEX_URL": index,
        "UV_DEFAULT_INDEX": index,
        "PIP_EXTRA_INDEX_URL": extra,
        "UV_EXTRA_INDEX_URL": extra,
        "PIP_TRUSTED_HOST": " ".join(urlsplit(url).netloc for url in plain),
        "NPM_CONFIG_REGISTRY": " ".join(mirror_urls(found, "npm")),
    }
    return {name: value for name, value in variables.items() if value}


def _with_secrets(found: HostNetwork, change: Callable[[str], str]) -> HostNetwork:
    mirrors = (
        Mirror(m.kind, m.url, m.authorization and change(m.authorization)) for m in found.mirrors
    )
    return dataclasses.replace(
        found, mirrors=tuple(mirrors), proxy=found.proxy and change(found.proxy)
    )
