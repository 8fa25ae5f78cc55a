"""Has the pilot run one of iDDS's scripts with this process's arguments, folder, environment and streams."""

# `socket` and `json` would treble the time that this takes to start.
import _socket
import marshal
import os
import sys

ours, theirs = _socket.socketpair()
descriptors = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (theirs.fileno(), 0, 1, 2))
pilot = _socket.socket(fileno=int(os.environ["STANDIN_PILOT_FD"]))
pilot.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
theirs.close()
ours.sendall(marshal.dumps((sys.argv[1:], os.getcwd(), dict(os.environ))))  # noqa: PTH109
ours.shutdown(_socket.SHUT_WR)
os._exit((ours.recv(1) or b"\x89")[0])
