"""A network policy has one form in requests and another, without its secrets, in answers."""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, model_validator
from pydantic.alias_generators import to_camel

from pinfold.model.egress.policy import (
    Domain,
    Match,
    Matcher,
    PairMatcher,
    Policy,
    PolicyChange,
    Reply,
    Rule,
)
from pinfold.model.egress.presets import PRESETS
from pinfold.model.egress.subscriptions import NAME_PATTERN
from pinfold.server.routing.answers import Json, Reader, Shape
from pinfold.server.routing.fields import Body, matching

_Short = Annotated[str, Field(max_length=300)]
SubscriptionName = Annotated[str, matching(NAME_PATTERN, "use a name like codex.a1b2")]
_RULE_FIELDS = ("injection_rules", "forward_rules", "response_rules")
_SHOWN_RULES = tuple(map(to_camel, _RULE_FIELDS))


class _Strict(Body, extra="forbid"):
    """A strict body ignores no field, or a misspelt one would allow more than was meant."""


class MatcherBody(_Strict):
    """A matcher tests a string. Set exactly one of its fields."""

    exact: str | None = None
    starts_with: str | None = None
    regex: str | None = None

    @model_validator(mode="after")
    def _one(self) -> "MatcherBody":
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("set exactly one of exact, startsWith and regex")
        return self


class PairBody(_Strict):
    """A pair matches a header or a query parameter by its key and its value."""

    key: MatcherBody | None = None
    value: MatcherBody | None = None


class MatchBody(_Strict):
    """A match picks the requests that a rule applies to."""

    path: MatcherBody | None = None
    method: list[str] | None = None
    query_string: list[PairBody] | None = None
    headers: list[PairBody] | None = None


class TransformBody(_Strict):
    """A transform sets headers on a request, outside the sandbox."""

    headers: dict[str, str] | None = None


class ResponseBody(_Strict):
    """A response is given to the sandbox in place of the real server's."""

    status_code: int
    headers: dict[str, str] | None = None
    body: str | None = None
    content_type: str | None = None


class RuleBody(_Strict):
    """A rule has an optional `match`, and one of `transform`, `forwardURL` and `response`."""

    match: MatchBody | None = None
    transform: list[TransformBody] | None = None
    forward_url: str | None = Field(default=None, alias="forwardURL")
    response: ResponseBody | None = None
    subscription: SubscriptionName | None = None
    """A stored login to add to an agent's calls, at its provider's host. Set no other field."""

    @model_validator(mode="after")
    def _subscription_alone(self) -> "RuleBody":
        if self.subscription and len(self.model_dump(exclude_none=True)) > 1:
            raise ValueError("a rule with a subscription takes no other field")
        return self


class SubnetsBody(_Strict):
    """Subnets are lists of CIDRs. Those in `deny` beat everything else in the policy."""

    allow: list[_Short] | None = None
    deny: list[_Short] | None = None


class PolicyBody(_Strict):
    """A policy is the `mode` `allow-all` or `deny-all` alone, or else any of the other fields."""

    mode: Literal["allow-all", "deny-all", "custom"] | None = None
    allow: dict[_Short, list[RuleBody]] | None = None
    """A map from each domain to its rules, or just a list of domains."""
    subnets: SubnetsBody | None = None
    # Answers use these three names, so a policy without rules can be sent back unchanged.
    allowed_domains: list[_Short] | None = None
    allowed_cidrs: list[_Short] | None = Field(default=None, alias="allowedCIDRs")
    denied_cidrs: list[_Short] | None = Field(default=None, alias="deniedCIDRs")
    presets: Annotated[list[str], Field(max_length=len(PRESETS))] | None = None
    """Names from `GET /pinfold/v1/network/presets`. Their hosts join `allow`."""
    merge: bool = False
    """Add all this to the present policy, which keeps its secrets. New rules come first."""

    @model_validator(mode="before")
    @classmethod
    def _list_as_map(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if any(given.get(name) for name in _SHOWN_RULES):
            raise ValueError("give rules under `allow`, by domain")
        given = {k: v for k, v in given.items() if k not in _SHOWN_RULES and not k.startswith("__")}
        allow = given.get("allow")
        if isinstance(allow, list) and all(isinstance(each, str) for each in allow):
            return {**given, "allow": {domain: [] for domain in allow}}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> "PolicyBody":
        if unknown := [each for each in self.presets or () if each not in PRESETS]:
            raise ValueError(f"presets: {unknown[0][:40]!r} is not one of {', '.join(PRESETS)}")
        if self.merge and self.mode == "deny-all":
            raise ValueError("merge only adds, so it cannot deny all. Leave merge out")
        lists = self.model_dump(exclude={"mode", "merge"}).values()
        if self.mode in ("allow-all", "deny-all") and any(lists):
            raise ValueError(f"{self.mode} takes no lists. Leave mode out")
        return self

    def change(self) -> PolicyChange:
        allow: dict[str, list[RuleBody]] = {domain: [] for domain in self.allowed_domains or ()}
        allow |= self.allow or {}
        subnets = self.subnets or SubnetsBody()
        policy = Policy(
            self.mode or "custom",
            tuple(Domain(pattern, tuple(map(_rule, rules))) for pattern, rules in allow.items()),
            (*(subnets.allow or ()), *(self.allowed_cidrs or ())),
            (*(subnets.deny or ()), *(self.denied_cidrs or ())),
        )
        return PolicyChange(policy, tuple(self.presets or ()), self.merge)


def _pairs(bodies: list[PairBody] | None) -> tuple[PairMatcher, ...]:
    return tuple(PairMatcher(_matcher(each.key), _matcher(each.value)) for each in bodies or ())


def _matcher(body: MatcherBody | None) -> Matcher | None:
    if body is None:
        return None
    kind: Any
    ((kind, text),) = body.model_dump(exclude_none=True).items()
    return Matcher(kind, text)


def _rule(body: RuleBody) -> Rule:
    if body.subscription:
        return Rule(headers={}, subscription=body.subscription)
    match = headers = reply = None
    if wanted := body.match:
        path, methods = _matcher(wanted.path), tuple(wanted.method or ())
        match = Match(path, methods, _pairs(wanted.query_string), _pairs(wanted.headers))
    if body.transform is not None:
        headers = {k: v for each in body.transform for k, v in (each.headers or {}).items()}
    if given := body.response:
        reply = Reply(given.status_code, given.headers or {}, given.body or "", given.content_type)
    return Rule(match, headers, body.forward_url, reply)


class NetworkPolicy(Shape[Policy]):
    """This is a policy as answers show it: with the names of injected headers, never the values."""

    read = Reader[Policy]()
    mode: Literal["allow-all", "deny-all", "custom"]
    allowed_domains: list[str] | None = read(
        lambda p: [*dict.fromkeys(domain.pattern for domain in p.domains)] or None
    )
    allowed_cidrs: tuple[str, ...] | None = read(lambda p: p.allowed_cidrs or None, "allowedCIDRs")
    denied_cidrs: tuple[str, ...] | None = read(lambda p: p.denied_cidrs or None, "deniedCIDRs")
    injection_rules: list[Json] | None
    forward_rules: list[Json] | None
    response_rules: list[Json] | None

    @classmethod
    def of(cls, record: Policy, **given: object) -> Self:
        if record.mode != "custom":
            return cast("Self", {"mode": record.mode})
        rules: dict[str, list[Json]] = {kind: [] for kind in _RULE_FIELDS}
        for domain in record.domains:
            for rule in domain.rules:
                action: Json
                if rule.reply:
                    kind, action = "response_rules", {"statusCode": rule.reply.status}
                elif rule.forward_url:
                    kind, action = "forward_rules", {"forwardURL": rule.forward_url}
                elif rule.subscription:
                    named = {"headerNames": ["Authorization"], "subscription": rule.subscription}
                    kind, action = "injection_rules", named
                else:
                    kind, action = "injection_rules", {"headerNames": [*(rule.headers or ())]}
                if match := rule.match and _present_match(rule.match):
                    action |= {"match": match, "matchDimensions": [*match]}
                rules[kind].append({"domain": domain.pattern, **action})
        return super().of(record, **{kind: found or None for kind, found in rules.items()})


def _present_match(match: Match) -> Json:
    def matcher(each: Matcher | None) -> Json | None:
        return {to_camel(each.kind): each.text} if each else None

    def given(**parts: object) -> Json:
        return {name: part for name, part in parts.items() if part}

    def pairs(each: tuple[PairMatcher, ...]) -> list[Json]:
        return [given(key=matcher(pair.key), value=matcher(pair.value)) for pair in each]

    return given(
        path=matcher(match.path),
        method=match.methods,
        queryString=pairs(match.query),
        headers=pairs(match.headers),
    )
