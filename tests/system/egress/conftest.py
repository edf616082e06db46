import pytest

from tests.support.network import OTHER_PUBLIC
from tests.support.probes import ALLOWED, DENIED


@pytest.fixture
def internet(online):
    online.internet.dns.add(ALLOWED)
    online.internet.dns.add(DENIED, OTHER_PUBLIC)
    yield online.internet
    online.internet.routes.clear()


@pytest.fixture
def sandbox(online, internet):
    """Creates one with a policy. It has the default image, unless told otherwise."""

    def make(policy=None, *, image="default", **body):
        return online.api.create(
            image=image, **body, **({"networkPolicy": policy} if policy else {})
        )

    return make
