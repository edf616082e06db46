"""A finished turn is committed, pushed and offered as a pull request here."""
