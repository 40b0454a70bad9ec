"""A search cluster's secrets, which the user's machine makes once and keeps."""

from __future__ import annotations

import os
import secrets
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from mrsearch_jax.errors import UserError


class Credentials:
    def __init__(self, project: str, name: str) -> None:
        home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.folder = home / "mrsearch" / "clusters" / f"{project}-{name}"

    def for_nodes(self, addresses: Sequence[str]) -> dict[str, str]:
        """Returns what a node needs: the authority, a certificate for these addresses, and the password."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        new_key = ("-newkey", "rsa:2048", "-nodes")
        if not (self.folder / "ca.pem").exists():
            (self.folder / "password").write_text(secrets.token_hex(24))
            self._openssl("req", *new_key, "-subj", "/CN=mrsearch authority", "-keyout", "ca.key", "-out", "ca.csr")
            self._sign("ca", "basicConstraints=critical,CA:TRUE\nkeyUsage=critical,keyCertSign", "-signkey", "ca.key")
        self._openssl("req", *new_key, "-subj", "/CN=mrsearch node", "-keyout", "node.key", "-out", "node.csr")
        names = f"subjectAltName={','.join(f'IP:{address}' for address in addresses)}\nauthorityKeyIdentifier=keyid"
        self._sign("node", names, "-CA", "ca.pem", "-CAkey", "ca.key", "-set_serial", str(secrets.randbits(63)))
        files = {"CA": "ca.pem", "CERTIFICATE": "node.pem", "PRIVATE_KEY": "node.key", "PASSWORD": "password"}
        return {f"MRSEARCH_ES_{name}": (self.folder / file).read_text() for name, file in files.items()}

    def save_for_clients(self, api_key: str) -> Path:
        """Returns a file for the shell's `source`, which exports the key and the authority."""
        values = {"MRSEARCH_ES_API_KEY": api_key, "MRSEARCH_ES_CA": (self.folder / "ca.pem").read_text()}
        (file := self.folder / "env").write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in values.items()))
        return file

    def _sign(self, name: str, extensions: str, *signer: str) -> None:
        (self.folder / "extensions").write_text(f"subjectKeyIdentifier=hash\n{extensions}\n")
        files = ("-in", f"{name}.csr", "-extfile", "extensions", "-out", f"{name}.pem")
        self._openssl("x509", "-req", "-sha256", "-days", "3650", *files, *signer)

    def _openssl(self, *words: str) -> None:
        try:
            subprocess.run(["openssl", *words], cwd=self.folder, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UserError(f"cannot make the cluster's certificates with openssl: {error}") from error
