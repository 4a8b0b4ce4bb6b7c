"""The tools behind `diff`, `identify`, `translate` and `inspect`."""
