"""These jobs run in a confined helper: all code that parses an image's tar or acts on its names."""
