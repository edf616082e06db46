"""Settings as they cross the control connection."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pinfold.host.network.settings import Limits, NetworkOptions, SessionNetwork, Summary
from pinfold.model.network import (
    Connection,
    Domain,
    Match,
    Matcher,
    PairMatcher,
    Policy,
    Reply,
    Rule,
)


def encode(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        return {each.name: encode(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: encode(each) for key, each in value.items()}
    return [encode(each) for each in value]


def decode_options(data: Any) -> NetworkOptions:
    return NetworkOptions(**data | {"limits": Limits(**data["limits"])})


def decode_summary(data: Any) -> Summary:
    connections = [Connection(**each) for each in data["connections"]]
    return Summary(connections, int(data["sent_bytes"]), int(data["received_bytes"]))


def decode_session(data: Any) -> SessionNetwork:
    return SessionNetwork(**data | {"policy": _policy(data["policy"])})


def _policy(data: Any) -> Policy:
    domains = (
        Domain(each["pattern"], tuple(map(_rule, each["rules"]))) for each in data["domains"]
    )
    cidrs = tuple(data["allowed_cidrs"]), tuple(data["denied_cidrs"])
    return Policy(data["mode"], tuple(domains), *cidrs)


def _rule(data: Any) -> Rule:
    match, reply = data["match"], data["reply"]
    return Rule(**data | {"match": match and _match(match), "reply": reply and Reply(**reply)})


def _match(data: Any) -> Match:
    query, headers = (tuple(map(_pair, data[part])) for part in ("query", "headers"))
    return Match(_matcher(data["path"]), tuple(data["methods"]), query, headers)


def _pair(data: Any) -> PairMatcher:
    return PairMatcher(_matcher(data["key"]), _matcher(data["value"]))


def _matcher(data: Any) -> Matcher | None:
    return Matcher(**data) if data else None
