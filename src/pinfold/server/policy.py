"""A network policy on the wire. Requests and responses have different shapes."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from pinfold.model.network import (
    Domain,
    Match,
    Matcher,
    PairMatcher,
    Policy,
    PolicyChange,
    Reply,
    Rule,
)
from pinfold.model.presets import PRESETS
from pinfold.server.fields import Body

Json = dict[str, Any]
_Short = Annotated[str, Field(max_length=300)]
_SHOWN_RULES = ("injectionRules", "forwardRules", "responseRules")
_MATCHER_NAMES = {"exact": "exact", "starts_with": "startsWith", "regex": "regex"}


class _Strict(Body, extra="forbid"):
    """A misspelt field must not be ignored: the policy would then allow more than was meant."""


class MatcherBody(_Strict):
    exact: str | None = None
    starts_with: str | None = None
    regex: str | None = None

    @model_validator(mode="after")
    def _one(self) -> "MatcherBody":
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("set exactly one of exact, startsWith and regex")
        return self


class PairBody(_Strict):
    key: MatcherBody | None = None
    value: MatcherBody | None = None


class MatchBody(_Strict):
    path: MatcherBody | None = None
    method: list[str] | None = None
    query_string: list[PairBody] | None = None
    headers: list[PairBody] | None = None


class TransformBody(_Strict):
    headers: dict[str, str] | None = None


class ResponseBody(_Strict):
    status_code: int
    headers: dict[str, str] | None = None
    body: str | None = None
    content_type: str | None = None


class RuleBody(_Strict):
    match: MatchBody | None = None
    transform: list[TransformBody] | None = None
    forward_url: str | None = Field(default=None, alias="forwardURL")
    response: ResponseBody | None = None


class SubnetsBody(_Strict):
    allow: list[_Short] | None = None
    deny: list[_Short] | None = None


class PolicyBody(_Strict):
    mode: Literal["allow-all", "deny-all", "custom"] | None = None
    allow: dict[_Short, list[RuleBody]] | None = None
    """Or a list of domains."""
    subnets: SubnetsBody | None = None
    # The response's spelling, so that a policy without rules can be sent back as it came.
    allowed_domains: list[_Short] | None = None
    allowed_cidrs: list[_Short] | None = Field(default=None, alias="allowedCIDRs")
    denied_cidrs: list[_Short] | None = Field(default=None, alias="deniedCIDRs")
    presets: Annotated[list[str], Field(max_length=len(PRESETS))] | None = None
    merge: bool = False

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


def _rule(body: RuleBody) -> Rule:
    match, reply = body.match, body.response
    headers = {k: v for each in body.transform or () for k, v in (each.headers or {}).items()}
    return Rule(
        Match(
            _matcher(match.path),
            tuple(match.method or ()),
            _pairs(match.query_string),
            _pairs(match.headers),
        )
        if match
        else None,
        None if body.transform is None else headers,
        body.forward_url,
        Reply(reply.status_code, reply.headers or {}, reply.body or "", reply.content_type)
        if reply
        else None,
    )


def _matcher(body: MatcherBody | None) -> Matcher | None:
    if body is None:
        return None
    kind: Any
    ((kind, text),) = body.model_dump(exclude_none=True).items()
    return Matcher(kind, text)


def _pairs(bodies: list[PairBody] | None) -> tuple[PairMatcher, ...]:
    return tuple(PairMatcher(_matcher(each.key), _matcher(each.value)) for each in bodies or ())


def present_policy(policy: Policy) -> Json:
    """With the names of injected headers, and never their values."""
    if policy.mode != "custom":
        return {"mode": policy.mode}
    shown: Json = {
        "allowedDomains": [*dict.fromkeys(domain.pattern for domain in policy.domains)],
        "allowedCIDRs": policy.allowed_cidrs,
        "deniedCIDRs": policy.denied_cidrs,
    }
    for domain in policy.domains:
        for rule in domain.rules:
            action: Json
            if rule.reply:
                kind, action = "responseRules", {"statusCode": rule.reply.status}
            elif rule.forward_url:
                kind, action = "forwardRules", {"forwardURL": rule.forward_url}
            else:
                kind, action = "injectionRules", {"headerNames": [*(rule.headers or ())]}
            if match := rule.match and _present_match(rule.match):
                action |= {"match": match, "matchDimensions": [*match]}
            shown.setdefault(kind, []).append({"domain": domain.pattern, **action})
    return {"mode": "custom"} | {name: value for name, value in shown.items() if value}


def _present_match(match: Match) -> Json:
    def matcher(each: Matcher | None) -> Json | None:
        return {_MATCHER_NAMES[each.kind]: each.text} if each else None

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
