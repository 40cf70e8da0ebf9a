"""A throwaway MinIO server on loopback, for the benchmarks and the tests."""

import http.client
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

from benchmarks.programs import find_program

_HOST = "127.0.0.1"
_START_TIMEOUT_SECONDS = 60


class MinioError(RuntimeError):
    """MinIO could not be started."""


class Minio:
    """Runs MinIO for the length of a `with` block, then deletes its data.

    It starts with no buckets. With `tls=True`, clients must trust `ca_file`. `stop()` and
    `start()` make an outage: the server comes back on the same port with the same data.
    """

    access_key = "fake-access-key"
    secret_key = "fake-secret-key"
    region = "us-east-1"

    def __init__(self, *, tls: bool = False) -> None:
        self.tls = tls
        self.port = 0
        self.ca_file: str | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.tls else 'http'}://{_HOST}:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """The AWS variables that send a client to this server and nowhere else."""
        variables = {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        if self.ca_file:
            variables["AWS_CA_BUNDLE"] = self.ca_file
        return variables

    def __enter__(self) -> Self:
        self._program = find_program("minio", "minio-server")
        self._root = Path(tempfile.mkdtemp(prefix="tffs-minio-", dir=memory_directory()))
        try:
            if self.tls:
                self.ca_file = _issue_certificate(self._root)
            self.port = _free_port()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        shutil.rmtree(self._root, ignore_errors=True)

    @property
    def trash(self) -> Path:
        return self._root / "data" / ".minio.sys" / "tmp" / ".trash"

    def start(self) -> None:
        """Returns once the server takes requests. Does nothing if it is running."""
        if self._process is not None:
            return
        environment = {
            "HOME": str(self._root),
            "PATH": os.environ.get("PATH", os.defpath),
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            # MinIO otherwise sizes this from free memory, and may queue parallel clients.
            "MINIO_API_REQUESTS_MAX": "1024",
        }
        command = [self._program, "server", "--quiet", f"--address={_HOST}:{self.port}"]
        command += [f"--certs-dir={self._root / 'certs'}", str(self._root / "data")]
        log_path = self._root / "minio.log"
        with log_path.open("wb") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise MinioError(f"MinIO did not start on {self.endpoint}:\n{log_path.read_text()}")
            time.sleep(0.02)

    def stop(self) -> None:
        """Kills the server, as a crash would, and keeps its data."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _is_ready(self) -> bool:
        connection: http.client.HTTPConnection
        if self.tls:
            context = ssl.create_default_context(cafile=self.ca_file)
            connection = http.client.HTTPSConnection(_HOST, self.port, timeout=2, context=context)
        else:
            connection = http.client.HTTPConnection(_HOST, self.port, timeout=2)
        try:
            # The "live" and "ready" checks pass before the store accepts writes.
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


def memory_directory() -> str | None:
    """A directory kept in memory, or None where there is none with room for large objects."""
    shared_memory = "/dev/shm"
    # Containers often mount only 64 MB there.
    if os.access(shared_memory, os.W_OK) and shutil.disk_usage(shared_memory).free > 4 * 2**30:
        return shared_memory
    return None


def _issue_certificate(root: Path) -> str:
    """Writes a server certificate where MinIO looks for one, and returns its CA's file."""
    import trustme

    authority = trustme.CA()
    certificate = authority.issue_cert(_HOST, "localhost")
    (root / "certs").mkdir()
    certificate.cert_chain_pems[0].write_to_path(root / "certs" / "public.crt")
    certificate.private_key_pem.write_to_path(root / "certs" / "private.key")
    authority.cert_pem.write_to_path(root / "ca.pem")
    return str(root / "ca.pem")


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])
