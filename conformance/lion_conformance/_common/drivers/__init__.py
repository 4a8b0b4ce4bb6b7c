"""One way to step every kind of optimizer. Each module imports only its own framework."""
