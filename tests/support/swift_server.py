"""Runs OpenStack Swift with its S3 API, as one process on loopback: swift_server.py FOLDER SOCKET ACCESS_KEY SECRET.

Debian's Python runs this file, since it has the package python3-swift. SOCKET is the descriptor of a listening socket.
"""

import logging
import socket
import sys
from array import array
from functools import partial
from pathlib import Path

import eventlet
import eventlet.wsgi
from swift.common import utils

# These stand in for /etc/swift/swift.conf and for syslog. Swift's other modules need both when they are imported.
utils.HASH_PATH_SUFFIX = b"test"
utils.ThreadSafeSysLogHandler = lambda **_: logging.StreamHandler()

serve = partial(eventlet.wsgi.server, log=logging.getLogger("wsgi"), log_output=False)


class NoMemcache:
    """Takes the place of memcached, which Swift's authentication insists on and S3 requests can do without."""

    def __getattr__(self, _):
        return lambda *_, **__: None


def start_storage(settings):
    """Starts the account, container and object servers, and writes the ring that leads to each."""
    from swift.account.server import AccountController
    from swift.common.ring import RingData
    from swift.container.server import ContainerController
    from swift.obj.server import ObjectController

    for ring, server in {
        "account": AccountController,
        "container": ContainerController,
        "object": ObjectController,
    }.items():
        listener = eventlet.listen(("127.0.0.1", 0))
        host, port = listener.getsockname()
        device = {"id": 0, "region": 1, "zone": 1, "weight": 1, "ip": host, "port": port, "device": "disk"}
        RingData([array("H", [0, 0])], [device], part_shift=31).save(f"{settings['swift_dir']}/{ring}.ring.gz")
        eventlet.spawn(serve, listener, server(settings))


def s3_application(settings, access_key, secret):
    from swift.common.middleware import listing_formats, slo, tempauth
    from swift.common.middleware.s3api import s3api
    from swift.proxy.server import Application

    user = {f"user_{access_key.replace(':', '_')}": f"{secret} .admin"}
    pipeline = Application(settings | {"account_autocreate": "true"})
    for middleware in (slo, tempauth, s3api, listing_formats):  # The innermost comes first.
        pipeline = middleware.filter_factory(settings | user)(pipeline)
    return lambda request, respond: pipeline(request | {"swift.cache": NoMemcache()}, respond)


def main(folder, descriptor, access_key, secret):
    from swift.common.http_protocol import SwiftHttpProtocol

    Path(folder, "disk").mkdir()
    settings = {"swift_dir": folder, "devices": folder, "mount_check": "false", "log_level": "WARNING"}
    start_storage(settings)
    listener = eventlet.greenio.GreenSocket(socket.socket(fileno=int(descriptor)))
    serve(listener, s3_application(settings, access_key, secret), protocol=SwiftHttpProtocol)


if __name__ == "__main__":
    main(*sys.argv[1:])
