"""The changed import against the optimizer that it replaces, over all that users vary."""
