"""These programs help to maintain Pinfold, and are not installed with it."""
