"""A throwaway Azurite, Microsoft's emulator of Azure Storage, on loopback.

Running this file installs it, and needs only the standard library.
"""

import base64
import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

VERSION = "3.35.0"  # The last that runs on Node.js 20.
ACCOUNT = "fakeaccount"
KEY = base64.b64encode(b"fake-key").decode()

_FOLDER = Path(__file__).resolve().parents[2] / ".tools" / f"azurite-{VERSION}"


def install():
    """Returns the blob server's program, after installing it from npm if need be."""
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with (_FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (_FOLDER / "installed").exists():
            if shutil.which("npm") is None:
                raise RuntimeError(f"Azurite is needed: install Node.js and npm to fill {_FOLDER}")
            options = ["--no-audit", "--no-fund", "--ignore-scripts", "--loglevel=error"]
            command = ["npm", "install", "--prefix", _FOLDER, *options, f"azurite@{VERSION}"]
            subprocess.run(command, check=True)
            (_FOLDER / "installed").touch()
    return _FOLDER / "node_modules" / ".bin" / "azurite-blob"


@contextlib.contextmanager
def azurite():
    """Yields the server's endpoint."""
    command = [install(), "--blobHost", "127.0.0.1", "--blobPort", "0", "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]
    environment = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
        ) as server,
    ):
        try:
            found = (re.search(r"listens on (http://\S+)", line) for line in server.stdout)
            listening = next(filter(None, found), None)
            assert listening, "Azurite did not start"
            yield listening[1]
        finally:
            server.kill()


def connection_string(endpoint, key=KEY):
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}/{ACCOUNT}"


if __name__ == "__main__":
    install()
