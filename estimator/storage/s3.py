"""s3fs, for credentials whose rights end at a prefix."""

import contextlib
from typing import Any

import s3fs


class S3FileSystem(s3fs.S3FileSystem):
    """Tells a missing key from a forbidden one.

    S3 answers 403 for a missing key unless the caller may list the whole bucket. And to learn whether `run` is a
    folder, s3fs first asks for the key `run`, which rights to `run/*` do not cover.
    """

    async def _call_s3(self, method: str, *defaults: Any, **arguments: Any) -> Any:
        try:
            return await super()._call_s3(method, *defaults, **arguments)
        except PermissionError as refusal:
            if method == "abort_multipart_upload":  # It would hide the fault that ended the upload.
                return None
            if method in ("head_object", "get_object") and await self._is_absent(arguments["Bucket"], arguments["Key"]):
                raise FileNotFoundError(arguments["Key"]) from refusal
            raise

    async def _is_absent(self, bucket: str, key: str) -> bool:
        """Only a listing counts as proof: a checkpoint that we may not read must never pass for one that is gone."""
        for prefix in (key, f"{key}/"):  # If only the second is allowed, `key` is the folder where the rights begin.
            with contextlib.suppress(PermissionError):
                page = await self._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1, **self.req_kw)
                return all(entry["Key"] != key for entry in page.get("Contents", ()))
        return False


# So that s3fs's `clear_instance_cache` drops our connections too.
S3FileSystem._cache = s3fs.S3FileSystem._cache  # noqa: SLF001
