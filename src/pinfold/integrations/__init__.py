"""Offers Pinfold to other people's agents, through MCP and the OpenAI Agents SDK."""
