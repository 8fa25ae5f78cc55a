"""Starts the grid, then obeys one JSON line at a time until standard input says null or closes."""

import json
import os
import secrets
import sys
import traceback
from pathlib import Path

from .loopback import LoopbackServer, grid_tls
from .node import PILOT, Node


def start(folder, ca_file, key):
    folder = Path(folder)
    panda, rest = LoopbackServer(grid_tls(folder / "host.pem", ca_file)), LoopbackServer()
    # The libraries read these when imported, and their defaults are public hosts.
    os.environ.update(
        dict.fromkeys(["PANDA_URL", "PANDA_URL_SSL", "PANDACACHE_URL"], f"{panda.url}/server/panda"),
        PANDA_BEHIND_REAL_LB="true",
        X509_CERT_DIR=str(Path(ca_file).parent),
        IDDS_HOST=rest.url,
    )
    node = Node(folder, key)
    (folder / "idds.cfg").write_text(
        f"[common]\nlogdir = {folder}\nloglevel = WARNING\n"
        f"[database]\ndefault = sqlite:///{folder}/idds.db?timeout=60\npool_size = 64\n"
        f"[rest]\nhost = {rest.url}\ncacher_dir = {folder}\n"
    )
    (folder / "auth.cfg").write_text(f"[Users]\nsuper_users = {PILOT}\n")
    os.environ.update(
        IDDS_CONFIG=str(folder / "idds.cfg"),
        IDDS_AUTH_CONFIG=str(folder / "auth.cfg"),
        IDDS_AUTH_TYPE="oidc",
        IDDS_VO="panda",
        IDDS_OIDC_TOKEN=secrets.token_hex(16),
    )

    from .site import Site

    return Site(folder, key, node, panda, rest), {"origin": panda.url, "idds_url": rest.url}


def main():
    # iDDS prints to standard output.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)

    site, urls = start(**json.loads(input()))
    print(json.dumps({"value": urls}), file=replies)
    while order := json.loads(sys.stdin.readline() or "null"):
        operation, arguments = order
        try:
            reply = {"value": getattr(site, operation)(**arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies)
    site.stop()
    os._exit(0)


main()
