"""What maintainers run in a clone."""
