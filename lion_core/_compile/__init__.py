"""From a rule to its program, and from that to passes and dense steps."""
