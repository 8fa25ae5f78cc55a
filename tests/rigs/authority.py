"""An SSH certificate authority, as at a centre whose logins last a day."""

import shlex
import subprocess
from pathlib import Path

SAID = "one-time-code-8841"


class Authority:
    """From now on `sshd` takes only what this has signed. `key` is the user's, and `command()` renews."""

    def __init__(self, sshd, folder):
        self._sshd, self._folder = sshd, Path(folder)
        self.key, self.certificate = self._folder / "key", self._folder / "key-cert.pub"
        for name in ("ca", "key"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self._folder / name], check=True)
        (sshd.folder / "user_key.pub").write_text("cert-authority " + (self._folder / "ca.pub").read_text())

    def sign(self, seconds):
        """Write a certificate that lasts so long, or with a negative number has expired, and return its text."""
        subprocess.run(self._signing(seconds), shell=True, check=True)
        return self.certificate.read_text()

    def command(self, seconds=3600, then=":"):
        """It is as talkative as the real ones, and fails while the authority is `down`."""
        here = shlex.quote(str(self._folder))
        talk = f"echo {SAID}; echo {SAID} >&2"
        return f"cd {here}; echo >>renewals; {talk}; [ ! -e down ] || exit 3; {self._signing(seconds)} && {then}"

    def down(self, down=True):
        (self._folder / "down").touch() if down else (self._folder / "down").unlink()

    def renewals(self):
        file = self._folder / "renewals"
        return len(file.read_text()) if file.exists() else 0

    def refusals(self):
        return self._sshd.log().count("Certificate invalid: expired")

    def _signing(self, seconds):
        words = ["ssh-keygen", "-qs", self._folder / "ca", "-I", "test", "-n", self._sshd.login]
        return shlex.join(map(str, [*words, "-V", f"-1d:{seconds:+}s", f"{self.key}.pub"]))
