"""The logic behind the routes. Every operation takes a caller, who sees only their own data."""
