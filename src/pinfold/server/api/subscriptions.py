"""These routes store the subscription logins that the gateway adds to agents' requests."""

from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from pinfold.control.network.subscription_store import Subscription as Record
from pinfold.control.network.token_endpoint import TOKEN_PATTERN
from pinfold.model.egress.subscriptions import Login
from pinfold.server.api.network_policy import SubscriptionName
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Reader, Shape
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import EXTRAS, Routes

routes = Routes("subscriptions")

SUBSCRIPTIONS = EXTRAS + "/subscriptions"
SUBSCRIPTION = SUBSCRIPTIONS + "/{subscription}"
_Token = Annotated[str, fields.matching(TOKEN_PATTERN, "use 16 to 16,384 visible ASCII characters")]
_Word = Annotated[str, fields.matching(r"[!-~]{1,256}", "use up to 256 visible ASCII characters")]


class Subscription(Shape[Record]):
    """A subscription is a login to a model's provider. No answer has its tokens."""

    read = Reader[Record]()
    name: str
    provider: str = read(lambda each: each.login.provider)
    account: dict[str, str | bool] = read(lambda each: each.login.account)
    issued_at: int
    """When the login was stored or last refreshed."""
    has_ended: bool
    """Whether the provider has refused to refresh it, so that its user must log in again."""


OneSubscription = Answer("OneSubscription", subscription=Subscription)
Subscriptions = Answer("Subscriptions", subscriptions=list[Subscription])


class SubscriptionBody(fields.Body, extra="forbid"):
    """This is the result of an agent's own login. Keep no copy: a refresh token works once."""

    provider: Literal["anthropic", "openai"]
    access_token: _Token
    refresh_token: _Token
    expires_at: fields.Offset
    """When the access token expires."""
    scopes: list[_Word] = Field(default_factory=list, max_length=32)
    account: dict[_Word, _Word | bool] = Field(default_factory=dict, max_length=32)
    """What agents need to know of the account, such as its plan. Answers show it."""


@routes.add("GET", SUBSCRIPTIONS, reads(Scope.PROJECT), Subscriptions)
async def list_subscriptions(call: Call) -> Response:
    """List the project's subscriptions."""
    found = call.plane.subscriptions.list(call.project)
    return Subscriptions(subscriptions=Subscription.each(found))


@routes.add("GET", SUBSCRIPTION, reads(Scope.PROJECT), OneSubscription)
async def get_subscription(call: Call, subscription: SubscriptionName) -> Response:
    """Get a subscription."""
    found = call.plane.subscriptions.get(call.project, subscription)
    return OneSubscription(subscription=Subscription.of(found))


@routes.add("PUT", SUBSCRIPTION, acts(Scope.PROJECT, "subscription.save"), OneSubscription)
async def save_subscription(
    call: Call, subscription: SubscriptionName, body: SubscriptionBody
) -> Response:
    """Store a login, in place of any of this name. The server refreshes it from now on."""
    tokens = body.access_token, body.refresh_token
    login = Login(body.provider, *tokens, body.expires_at, tuple(body.scopes), body.account)
    saved = await call.plane.subscriptions.save(call.project, subscription, login)
    return OneSubscription(subscription=Subscription.of(saved))


@routes.add("DELETE", SUBSCRIPTION, acts(Scope.PROJECT, "subscription.delete"), OneSubscription)
async def delete_subscription(call: Call, subscription: SubscriptionName) -> Response:
    """Delete a subscription, and cut the connections that use it. The provider is not told."""
    deleted = await call.plane.subscriptions.delete(call.project, subscription)
    return OneSubscription(subscription=Subscription.of(deleted))
