"""Parses each `--secret`. An error gives its number, since it must not quote it."""

from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.network.secret_specs import parse_secret
from pinfold.sdk.network.secrets import Secret


def parse_secrets(specs: list[str] | None) -> list[Secret]:
    secrets = []
    for number, spec in enumerate(specs or (), 1):
        try:
            secrets.append(parse_secret(spec))
        except InvalidRequestError as error:
            which = f" number {number}" if len(specs or ()) > 1 else ""
            raise UsageError(f"--secret{which}: {error.message}") from None
    return secrets
