"""Reads the machine's capacity and the projects' quotas. Only the CLI uses this."""

from pinfold.sdk.transport.api import Call
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import blocking_api
from pinfold.sdk.values import Json


def read_capacity(client: Client) -> Json:
    return finish(blocking_api(client).json(Call("GET", "/pinfold/v1/capacity")))
