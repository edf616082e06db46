"""What runs in a confined helper: all code that parses a tar or acts on the names in one."""
