"""The file format that vectors, snapshots and traces share."""
