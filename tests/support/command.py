"""The `lion-suite` command, found as its installed script finds it."""

from importlib.metadata import distribution

main = distribution("lion-suite").entry_points["lion-suite"].load()
