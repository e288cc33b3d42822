"""The routes. Each parses a request, calls one function and returns a schema."""
