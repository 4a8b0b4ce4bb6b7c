"""The porting tools, with all three frameworks in one process."""
