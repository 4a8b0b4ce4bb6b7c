"""Each dialect, held against the library that it is named after."""
