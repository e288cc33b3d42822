"""Blobs in an S3 bucket. Credentials and the region come from AWS's standard sources."""

import errno
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from workers.store.blob_backends import CHUNK_BYTES

_ERRNOS = {"404": errno.ENOENT, "NoSuchKey": errno.ENOENT, "403": errno.EACCES, "AccessDenied": errno.EACCES}


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except ClientError as failure:
        code = failure.response.get("Error", {}).get("Code")
        raise OSError(_ERRNOS.get(code, errno.EIO), f"S3 answered {code}") from failure
    except (BotoCoreError, Boto3Error) as failure:
        raise OSError(errno.EIO, f"S3 can't be used ({type(failure).__name__})") from failure


class S3Backend:
    def __init__(self, url: str, endpoint_url: str | None) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        config = Config(
            connect_timeout=3,
            retries={"mode": "standard", "total_max_attempts": 3},
            # Some servers refuse the checksums that boto3 adds by default. A download is checked by its SHA-256.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self._client = boto3.client("s3", endpoint_url=endpoint_url, config=config)
        self._transfer = TransferConfig(max_concurrency=2)
        self._transfer.max_in_memory_upload_chunks = 2  # A chunk is 8 MB. The default doubles the API's memory.

    def _object(self, digest: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}{digest[:2]}/{digest}"}

    def has(self, digest: str) -> bool:
        """True if the blob exists. Without s3:ListBucket a missing key gives 403, so `put` reports a real denial."""
        try:
            self.size(digest)
        except (FileNotFoundError, PermissionError):
            return False
        return True

    def size(self, digest: str) -> int:
        with _as_os_errors():
            return int(self._client.head_object(**self._object(digest))["ContentLength"])

    def put(self, digest: str, source: BinaryIO) -> None:
        with _as_os_errors():
            self._client.upload_fileobj(source, **self._object(digest), Config=self._transfer)

    def read(self, digest: str, part: range | None = None) -> Iterator[bytes]:
        only = {"Range": f"bytes={part.start}-{part.stop - 1}"} if part else {}
        with _as_os_errors():
            return self._chunks(self._client.get_object(**self._object(digest), **only)["Body"])

    def _chunks(self, body: Any) -> Iterator[bytes]:
        with _as_os_errors(), closing(body):
            yield from body.iter_chunks(CHUNK_BYTES)

    def fetch(self, digest: str, destination: Path) -> None:
        with destination.open("wb") as file:
            file.writelines(self.read(digest))

    def remove(self, digest: str) -> None:
        with _as_os_errors():
            self._client.delete_object(**self._object(digest))

    def check(self) -> None:
        try:
            with _as_os_errors():
                self._client.head_bucket(Bucket=self._bucket)
        except PermissionError:  # HeadBucket needs s3:ListBucket. A write also shows that the credentials work.
            with _as_os_errors():
                self._client.put_object(Bucket=self._bucket, Key=f"{self._prefix}.writable", Body=b"")

    def tidy(self, before: float) -> None:
        """Aborts old multipart uploads. Without permission to list them, that is left to lifecycle rules."""
        with suppress(PermissionError), _as_os_errors():
            listing = self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=self._prefix)
            for upload in listing.get("Uploads", ()):
                is_ours = upload["Key"] == self._object(upload["Key"][-64:])["Key"]
                if is_ours and "Initiated" in upload and upload["Initiated"].timestamp() < before:
                    self._client.abort_multipart_upload(
                        Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
