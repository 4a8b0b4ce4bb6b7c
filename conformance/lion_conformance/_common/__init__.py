"""What the harness and the porting tools share."""
