"""What each library's optimizers hold. Only the modules in each `live` need the library."""
