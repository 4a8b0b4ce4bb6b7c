"""One file for each optimizer, and `terms` for the parts of formulas that several share."""
