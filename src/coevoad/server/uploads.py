"""Validation that all upload routes share."""

from fastapi import Request

from coevoad.errors import CoevoadError


async def require_single_file(request: Request) -> None:
    """Reject a form with several files, because the client could apply the single response to all of them."""
    fields = (await request.form()).multi_items()
    if (file_count := sum(key == "file" or not isinstance(value, str) for key, value in fields)) > 1:
        raise CoevoadError(f"the request holds {file_count} files: send each in a separate request")
