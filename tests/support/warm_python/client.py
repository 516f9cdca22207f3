"""client.py SOCKET ARGUMENT...: stand in for the process that the server forks for us.

It passes signals on and ends as that process does. If it is killed, the server kills that too.
"""

import marshal
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as reply:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"."], [0, 1, 2])
    request = marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd()))  # noqa: PTH109
    server.sendall(len(request).to_bytes(4) + request)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    code = int(reply.readline() or sys.exit("The server of warm_python has ended."))
if code < 0:
    if -code in (*PASSED_ON, signal.SIGPIPE):
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
sys.exit(code)
