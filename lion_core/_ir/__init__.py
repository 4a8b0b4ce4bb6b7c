"""The arithmetic: values, their graph of primitives, exact functions and storage formats."""
