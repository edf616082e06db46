"""Which tool calls wait for a person. It catches accidents: the sandbox is the boundary."""

from pinfold.agent.approvals.policy import Approvals

__all__ = ["Approvals"]
