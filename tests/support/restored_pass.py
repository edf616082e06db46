"""The restored pass, `pytest --restored resumed` or `--restored forked`, which works with any test.

Each sandbox that a test creates through `Api.create` has then been dumped and restored before the
test gets it. `scripts/test --all` takes the isolation suite through both.
"""

from tests.support.api import Api

_create = Api.create


def resumed(api, **body):
    box = _create(api, **body | {"pausable": True, "persistent": True})
    api.post(f"{box.extras_path}/pause")
    return _checked(box.resume())


def forked(api, **body):
    own = {key: body.pop(key) for key in ("name",) if key in body}
    source = _create(api, **body | {"pausable": True})
    fork = source.fork(withMemory=True, **own)
    source.delete()
    return _checked(fork)


def _checked(box):
    """A sandbox that booted from its files instead would pass every test for the wrong reason."""
    assert box.session["pinfoldRestore"]["code"] == "restored", box.session
    return box


def pytest_addoption(parser):
    parser.addoption(
        "--restored", choices=("resumed", "forked"), help="test in sandboxes that were restored"
    )


def pytest_configure(config):
    Api.create = {"resumed": resumed, "forked": forked, None: _create}[config.getoption("restored")]
