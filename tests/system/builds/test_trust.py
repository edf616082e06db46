"""The CAs that a command is lent reach its programs, and neither a later step nor the image."""

import pytest

from pinfold import Secret
from tests.support.probes import ALLOWED
from tests.system.builds.test_steps import files_of
from tests.system.guest.test_trust_stores import other_ca, store_of_a_user

BROKERED = [Secret.header(ALLOWED, "Authorization", "brokered")]
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


@pytest.mark.parametrize("store", ["/jdk/lib/security/cacerts", "/jdk/jre/lib/security/cacerts"])
def test_a_jdk_that_a_command_unpacks_trusts_the_gateway_until_it_ends(project, store):
    """A shell stands in for java, and waits for what the real one gets in good time."""
    java = f"""
        mkdir /tmp/hsperfdata_root && : > /tmp/hsperfdata_root/$$
        timeout 60 sh -c "until grep -q 'Pinfold sandbox' {store}; do sleep 0.01; done" || exit
    """
    unpack = (
        f"mkdir -p /jdk/bin $(dirname {store}) && cp /given/cacerts {store} && cp /bin/sh /jdk/bin"
    )
    steps = (
        f"COPY . /given\nRUN {unpack} && /jdk/bin/sh /given/java\nRUN cmp /given/cacerts {store}"
    )
    project.write({"java": java, "cacerts": store_of_a_user("PKCS12")})
    project.build(steps, secrets=BROKERED)


def test_a_store_that_a_command_copies_reaches_the_image_without_the_cas(project):
    given = {"cacerts": store_of_a_user("PKCS12"), "ca-certificates.crt": other_ca("mine").encode()}
    steps = f"""
        COPY ca-certificates.crt {BUNDLE}
        COPY cacerts /etc/ssl/certs/java/
        RUN mkdir /out && cp {BUNDLE} /etc/ssl/certs/java/cacerts /out && grep -l Pinfold /out/*
        RUN --network=none ! grep -r Pinfold /etc/ssl
    """
    root = files_of(project, project.write(given).build(steps, secrets=BROKERED))
    assert project.output.split() == ["/out/ca-certificates.crt", "/out/cacerts"]
    assert {each.name: each.read_bytes() for each in (root / "out").iterdir()} == given
