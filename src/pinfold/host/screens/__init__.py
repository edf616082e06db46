"""Works out what a terminal shows from what was written to it, in a confined helper."""
