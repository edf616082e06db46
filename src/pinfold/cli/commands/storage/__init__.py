"""These commands manage what the server stores: drives, snapshots and images."""
