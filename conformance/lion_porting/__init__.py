"""Moving a run between frameworks, and finding where two runs differ.

All of it is private: users come through doors such as `lion_core.Snapshot` and `lion_torch.record`.
docs/contributing.md has the map. Importing it imports no framework.
"""
