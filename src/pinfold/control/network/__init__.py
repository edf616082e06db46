"""This package checks network policies, hands them to the gateway, and names previews."""
