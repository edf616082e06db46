"""A tracked file that is named like credentials stays home, wherever in it the password is."""

import base64
import json

import pytest

from tests.support.labelled import filled
from tests.support.projects import repository

# Each name was held back by the first release, whatever the file held.
NAMES = """auth.json credentials credentials.json credentials.toml my-service-account.json
client_secret.json id_rsa a.pem a.key a.tfvars a.tfvars.json kubeconfig .npmrc .pypirc .yarnrc
.yarnrc.yml .s3cfg .docker/config.json .ssh/notes .aws/a .azure/a .kube/a .gcloud/a auth.json.bak
messages/credentials.json lang/auth.json locales/auth.json"""
PASSWORDS = [
    *("Maple41", "sunshine", "Sunshine", "$unshine", "#sunshine", "48213957", "19.08.1985"),
    *("Correct horse battery staple", "sonnenbl\u00fcmchen", "sun@shine.io", "c3Vuc2hpbmU="),
]
PLACES = [
    *("§", "zoe\n§", "zoe:§", "zoe §", "admin=§", "admin: §", "password = §", "user=zoe\n§"),
    *('{"admin": "§"}', '{"admin":\n"§"}', '{"zoe": {"type": "basic", "value": "§"}}', '["§"]'),
    *('[["zoe", "§"]]', '{"user": "zoe:§"}', '{"a": "§", "a": ""}', '{"admin": "§",}', "- §"),
    *('{"passphrase": "§"}', '{"secret_id": "§"}', '{"url": "https://acme.io/?p=§"}'),
    *('{"url": "https://§@acme.io"}', '{"url": "https://zoe:§@localhost"}', "<zoe>§</zoe>"),
    *("region = eu-west-1\n# admin = §", "# The password is §", "# zoe / §", "db = ${DB:-§}"),
    *("db = <<EOT\n§\nEOT", "#!/bin/sh\necho '§'", "«pem CERTIFICATE»\n§", "[db]\nzoe = '§'"),
    *('{"description": "log in with §"}', "args: [--password, §]", "user: zoe §"),
]


def sent(transfers, root, files):
    plan = transfers.plan(repository(root, files))
    return {path: files[path] for path in plan.files}


def test_no_name_lets_a_password_through(transfers, root):
    assert not sent(transfers, root, dict.fromkeys(NAMES.split(), '{"admin": "sunshine"}'))


def test_no_place_in_the_file_lets_a_password_through(transfers, root):
    texts = [filled(place).replace("§", each) for place in PLACES for each in PASSWORDS]
    files = {f"{number}/auth.json": f"{text}\n" for number, text in enumerate(texts)}
    assert not sent(transfers, root, files)


@pytest.mark.parametrize(
    "value", ["Maple41", "«password»", "«alnum 24»", "https://a:sunshine@b.io"]
)
def test_a_translation_goes_unless_it_holds_more_than_words(transfers, root, value):
    words = {"password": "Passwort", "sso": "Mit OAuth2 anmelden", "step2": "Noch {{count}} Tage"}
    files = {
        "locales/de/auth.json": json.dumps(words),
        "locales/en/auth.json": json.dumps(words | {"admin": filled(value)}),
    }
    assert list(sent(transfers, root, files)) == ["locales/de/auth.json"]


def test_a_dummy_does_not_excuse_the_login_beside_it(transfers, root):
    nobody = base64.b64encode(b"00000000-0000-0000-0000-000000000000:").decode()
    files = {
        "tokens.json": '{"access_token": "«jwt 1600000000»", "refresh_token": "«url 43»"}',
        "pull.json": json.dumps({"auths": {"a.io": {"auth": nobody, "identitytoken": "«uuid»"}}}),
        "local.sh": "echo machine localhost login root password «word»",
        "dollar.sh": "machine acme.io login root password $unshine",
    }
    assert not sent(transfers, root, {path: filled(text) for path, text in files.items()})


def test_a_long_run_of_one_character_hides_nothing(transfers, root):
    fillers = [*"a1 \"'#[{,=-\\", "a://a", "${", "a="]
    files = {f"{n}.key": f"{each * 30_000}\nsunshine" for n, each in enumerate(fillers)}
    assert not sent(transfers, root, files)
