"""System calls that the standard library lacks, and process plumbing."""
