import pytest

import pinfold
from pinfold import GitSource, NetworkPolicy, Sandbox, Secret, TarballSource
from tests.support.network import OTHER_PUBLIC
from tests.system.sdk.peers import PASSWORD, REPOSITORY, TARBALL, serve_sources

pytestmark = pytest.mark.anyio


@pytest.fixture
def client(online):
    for name in ("a.test", "b.test", "api.test", "api.anthropic.com"):
        online.internet.dns.add(name)
    return pinfold.Client(url=online.url, token=online.token)


@pytest.fixture
def anyio_backend():
    """A loop for each test, so that its threads and connections stay in the namespace."""
    return "asyncio"


async def reaches(sandbox, host):
    return (await sandbox.run(["wget", "-qO-", f"http://{host}/"])).exit_code == 0


async def test_from_a_refusal_to_a_policy_that_allows_it(tiny):
    secrets = [Secret.header("api.test", "X-Key", "s3cret")]
    sandbox = await tiny(network=NetworkPolicy(domains=["a.test"]), secrets=secrets)
    hosts = ("a.test", "b.test", OTHER_PUBLIC)
    assert [await reaches(sandbox, host) for host in hosts] == [True, False, False]
    verdicts = {(each.host, each.verdict) for each in await sandbox.network.log()}
    assert verdicts >= {("a.test", "allowed"), ("b.test", "denied")}
    found = await sandbox.network.suggest()
    assert (found.domains, found.cidrs, found.exceptions) == (("b.test",), (OTHER_PUBLIC,), ())

    await sandbox.network.allow(domains=found.domains, cidrs=found.cidrs)
    assert [await reaches(sandbox, host) for host in hosts] == [True, True, True]
    assert sandbox.info.raw["networkPolicy"]["injectionRules"][0]["domain"] == "api.test"
    await sandbox.network.set(NetworkPolicy.deny_all())
    assert not await reaches(sandbox, "a.test")

    rules = {"allow": {"a.test": [{"response": {"statusCode": 204}}]}}
    fork = await sandbox.fork(network=NetworkPolicy.from_api(rules))
    assert fork.info.raw["networkPolicy"]["responseRules"][0]["statusCode"] == 204


def test_secrets_are_added_where_they_belong_and_narrow_nothing(online, client, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "model-key")
    secrets = [Secret.provider("anthropic"), Secret.provider("openai", key="other-key")]
    sandbox = Sandbox.create(secrets=secrets, env={"OPENAI_API_KEY": "mine"}, client=client)
    sandbox.update(secrets=[Secret.header("api.test", "X-Api-Key", "own-key", path_prefix="/in/")])
    script = """
        echo $ANTHROPIC_API_KEY $OPENAI_API_KEY
        curl -fsS -d '' https://api.anthropic.com/v1/messages https://api.anthropic.com/v1/files
        curl -fsS https://api.test/in/a https://api.test/out https://b.test/
    """
    output = sandbox.run(script, shell=True, check=True).stdout_text
    assert output.splitlines()[0] == "pinfold-adds-the-real-key mine"
    seen = [each["headers"].get("x-api-key") for each in online.internet.requests]
    assert seen == ["model-key", None, "own-key", None, None]


def test_a_git_source_and_a_lent_login(online, client, tmp_path):
    serve_sources(online.internet, tmp_path)
    source = GitSource(REPOSITORY, revision="v2", depth=1, username="me", password=PASSWORD)
    sandbox = Sandbox.get_or_create("app", source=source, client=client)
    assert sandbox.run(["git", "log", "--format=%s"], cwd="app").stdout == b"v2\n"
    assert sandbox.run(["git", "fetch"], cwd="app").exit_code
    sandbox.update(secrets=[Secret.git(REPOSITORY, username="me", password=PASSWORD)])
    sandbox.run(["git", "fetch"], cwd="app", check=True)


async def test_a_tarball_source(online, tiny, tmp_path):
    serve_sources(online.internet, tmp_path)
    assert await (await tiny(source=TarballSource(TARBALL))).files.exists("unpacked")
    with pytest.raises(pinfold.InvalidRequestError) as caught:
        await tiny(source=TarballSource("http://missing.test/app.tgz"))
    assert caught.value.code == "source_failed"
    with pytest.raises(pinfold.InvalidRequestError, match="not both"):
        await tiny(source=TarballSource(TARBALL), snapshot="snap_1")
