import textwrap

import pytest

from pinfold.control.builds.dockerfile.evaluation import evaluate
from pinfold.control.builds.dockerfile.planning import decode
from pinfold.control.builds.dockerfile.syntax import parse


@pytest.fixture
def plan():
    """Plans in this process. `bases` has the settings of the images that have any."""

    def make(text, *, args=(), target=None, bases=()):
        content = textwrap.dedent(text).lstrip("\n").encode() if isinstance(text, str) else text
        return evaluate(
            parse(decode(content, "Dockerfile"), "Dockerfile"),
            args=dict(args),
            target=target,
            architecture="amd64",
            config_of=lambda reference, _: dict(bases).get(reference, {}),
        )

    return make
