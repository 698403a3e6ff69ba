"""A folder in an object store, and the variables that say how to reach each kind of store."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from quantserve.errors import CheckpointError


@dataclass(frozen=True, kw_only=True)
class Service:
    """obstore reads all of these variables itself."""

    bucket: str  # its word for one
    endpoints: tuple[str, ...]  # the first that is set counts
    credentials: tuple[str, ...]
    give_credentials: str
    unsigned: str
    permissions: str


SERVICES = {
    "s3": Service(
        bucket="bucket",
        endpoints=("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        credentials=(
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        ),
        give_credentials="AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (~/.aws is not read)",
        unsigned="AWS_SKIP_SIGNATURE",
        permissions="s3:ListBucket and s3:GetObject",
    ),
    "gs": Service(
        bucket="bucket",
        endpoints=("GOOGLE_BASE_URL",),
        credentials=("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_BEARER_TOKEN"),
        give_credentials="GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_SERVICE_ACCOUNT_KEY",
        unsigned="GOOGLE_SKIP_SIGNATURE",
        permissions="the role Storage Object Viewer",
    ),
    "az": Service(
        bucket="container",
        endpoints=("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        credentials=(
            "AZURE_STORAGE_ACCOUNT_KEY",
            "AZURE_STORAGE_SAS_TOKEN",
            "AZURE_STORAGE_TOKEN",
            "AZURE_CLIENT_SECRET",
            "AZURE_FEDERATED_TOKEN_FILE",
        ),
        give_credentials="AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
        unsigned="AZURE_SKIP_SIGNATURE",
        permissions="the role Storage Blob Data Reader, or a SAS that may read and list",
    ),
}
AZURE_ACCOUNT = "AZURE_STORAGE_ACCOUNT_NAME"

_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{0,254}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Address:
    scheme: str
    bucket: str
    prefix: str  # without a slash at either end

    @classmethod
    def parse(cls, url: str) -> Address:
        scheme, _, rest = url.partition("://")
        bucket, _, path = rest.partition("/")
        steps = [step for step in path.split("/") if step]
        if not _BUCKET.fullmatch(bucket) or "?" in path or not path.isprintable() or {".", ".."} & set(steps):
            # The URL is not quoted, since what is wrong with it may be a key or a signature in it.
            message = (
                f"Write the URL as {scheme}://{SERVICES[scheme].bucket.upper()}/PATH, with no user, port, query "
                "or dots for folders. Endpoints and credentials come from the environment."
            )
            raise CheckpointError.of("model_not_found", message)
        return cls(scheme=scheme, bucket=bucket, prefix="/".join(steps))

    @property
    def service(self) -> Service:
        return SERVICES[self.scheme]

    @property
    def endpoint(self) -> str:
        """Empty for the cloud's own."""
        return next(filter(None, map(variable, self.service.endpoints)), "")

    @property
    def account(self) -> str:
        return variable(AZURE_ACCOUNT) if self.scheme == "az" else ""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".removesuffix("/")


def variable(name: str) -> str:
    """Without the line break that a Secret made from a file ends in."""
    return os.environ.get(name, "").strip()
