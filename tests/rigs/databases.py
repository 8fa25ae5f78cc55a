"""Real database servers on loopback. Each function gives SQLAlchemy's address, and its server ends with `stack`."""

import os
import secrets
import shutil
import subprocess
from pathlib import Path

from airflow_hpc_provider.testing._daemon import LOOPBACK, Daemon, find_programs, is_listening, reserve_port

ROOT = Path(__file__).parents[2]
#: For Airflow's PYTHONPATH.
DRIVERS = ROOT / ".venv-drivers"


def serve(stack, command, log):
    server = Daemon(command, env={"PATH": os.environ["PATH"]}, log=log)
    stack.callback(server.close)
    return server


def mysql(stack, folder):
    program, password, port = ROOT / ".venv-mysql-server/bin/mysqld", secrets.token_hex(16), reserve_port(stack)
    assert program.exists(), "Run `make setup` first."
    (first := folder / "first.sql").write_text(
        f"CREATE DATABASE airflow;\nCREATE USER airflow IDENTIFIED BY '{password}';\n"
        "GRANT ALL ON airflow.* TO airflow;\n"
    )
    command = [program, "--no-defaults", f"--datadir={folder}/mysql", *(["--user=root"] if os.getuid() == 0 else [])]
    command += ["--innodb-flush-log-at-trx-commit=0", "--skip-log-bin", "--performance-schema=OFF"]
    subprocess.run([*command, "--initialize-insecure"], check=True, capture_output=True)
    command += [f"--bind-address={LOOPBACK}", f"--port={port}", f"--socket={folder}/mysql.sock", "--mysqlx=OFF"]
    serve(stack, [*command, f"--init-file={first}"], folder / "mysql.log").wait_until(
        lambda: "ready for connections" in (folder / "mysql.log").read_text() and is_listening(port)
    )
    return f"mysql+mysqldb://airflow:{password}@{LOOPBACK}:{port}/airflow"


def postgresql(stack, folder):
    # Debian keeps the server's programs off the PATH.
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [
        find_programs({"initdb": "postgresql"})["initdb"]
    ]
    programs, data, secret, as_user = Path(found[-1]).parent, folder / "postgres", folder / "password", []
    data.mkdir()
    secret.write_text(password := secrets.token_hex(16))
    secret.chmod(0o600)
    if os.getuid() == 0:
        # PostgreSQL refuses to run as root.
        folder.chmod(0o711)
        for path in (data, secret):
            shutil.chown(path, "postgres")
        as_user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
    options = ["--username=airflow", "--auth=scram-sha-256", f"--pwfile={secret}", "--encoding=UTF8", "--no-sync"]
    subprocess.run([*as_user, programs / "initdb", *options, data], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    port = str(reserve_port(stack))
    command = [*as_user, programs / "postgres", "-D", data, "-h", LOOPBACK, "-p", port, "-k", "", "-F"]
    ready = [programs / "pg_isready", "-q", "-h", LOOPBACK, "-p", port]
    serve(stack, command, folder / "postgres.log").wait_until(lambda: subprocess.call(ready) == 0)
    return f"postgresql+psycopg2://airflow:{password}@{LOOPBACK}:{port}/postgres"
