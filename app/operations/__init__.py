"""What the routes do, apart from HTTP. Everything is done for a caller, who sees only what is theirs."""
