import sys
from argparse import Namespace

from app.cli import Exit, UsageError
from app.cli.common import read_settings
from app.cli.startup import explaining_failures
from app.text import printable
from workers.settings import Settings
from workers.store.database import open_database
from workers.store.keys import KeyNameError, Keys


def main(arguments: Namespace) -> Exit:
    settings = read_settings(Settings, arguments)
    with explaining_failures():
        keys = Keys(open_database(settings))
    if arguments.action == "list":
        for key in keys.all():
            revoked = f"\trevoked {key.revoked_at:%F %R} UTC" if key.revoked_at else ""
            print(f"{key.name}\tcreated {key.created_at:%F %R} UTC{revoked}")
        return Exit.OK
    if not (0 < len(arguments.name) <= 255 and arguments.name.isprintable()):
        raise UsageError(f'"{printable(arguments.name)}" is not a name of 1 to 255 printable characters')
    is_first = not keys.exist()
    try:
        secret = getattr(keys, arguments.action)(arguments.name)
    except KeyNameError as wrong:
        raise UsageError(str(wrong)) from None
    if secret:
        print(secret)
        where = "LOWERDECK_DATABASE_URL" if settings.database_url else settings.data_dir
        print(f"Save this key now: only its hash is stored (in {where}).", file=sys.stderr)
    if is_first:
        print("Requests now need a key. `lowerdeck keys adopt NAME` gives a key the earlier jobs.", file=sys.stderr)
    return Exit.OK
