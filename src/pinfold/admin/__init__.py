"""An operator's work on a whole home is done here: making, backing up and removing it."""
