"""Two backends ship with Pinfold: a sandbox, and a local directory."""
