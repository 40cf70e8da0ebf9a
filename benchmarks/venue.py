"""Where a run takes place, as a row and its contenders see it."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.link import Link


@dataclass(frozen=True)
class Venue:
    """A local directory and a prefix of a bucket, both made for this run and removed after it."""

    scratch: Path
    bucket: str = ""
    prefix: str = ""
    region: str = ""
    store_endpoint: str = ""
    ca_file: str | None = None
    link: Link | None = None
    trash: Path | None = None
    link_name: str = ""
    fast_tls: bool = True

    @property
    def endpoint(self) -> str:
        """Where contenders send their requests."""
        return self.link.endpoint if self.link else self.store_endpoint

    def direct(self) -> "Venue":
        """The same data without the link's delay or counters, for setting up and checking."""
        return replace(self, link=None)

    def empty_trash(self) -> None:
        """MinIO keeps what was deleted for minutes, and here its data is in memory."""
        for path in self.trash.glob("*") if self.trash else ():
            shutil.rmtree(path, ignore_errors=True)

    def key(self, name: str) -> str:
        return f"{self.prefix}{name}"

    def path(self, name: str) -> str:
        return f"{self.bucket}/{self.key(name)}"

    def url(self, name: str) -> str:
        return f"s3://{self.path(name)}"
