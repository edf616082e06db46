"""This package has network policies, secrets, previews and forwarded ports."""
