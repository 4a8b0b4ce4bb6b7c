"""The parts of `_fit`: a sample of the runs, a rule's errors on it, and the search for the rule."""
