def printable(text: str) -> str:
    """Escapes control characters, which could drive a terminal, and which XML and SQL can't always store."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def stored_name(name: str) -> str:
    return printable(name)[:255]
