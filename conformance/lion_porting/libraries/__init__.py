"""What each library's optimizers hold.

A library's `codec` makes a `Run` of its state, given as plain dicts and `Stored` arrays, and
imports no framework. `convert` gets that form from a file, and `live` from the library's objects.
"""
