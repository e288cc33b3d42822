def printable(text: str) -> str:
    """With control characters escaped. Users' names must not steer a terminal, or hold what XML or SQL can't."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def stored_name(name: str) -> str:
    return printable(name)[:255]
