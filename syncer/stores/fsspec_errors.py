"""Tell which errors of an fsspec filesystem are worth another try.

The clients of Azure and Google are optional, so their errors are recognised without importing them.
"""

from manifests.base.errors import UnavailableError, UsageError
from manifests.base.text import without_secrets
from syncer.stores.retrying import TransientError
from syncer.stores.storage_options import StorageOptions

_NO_CREDENTIALS = {"ClientAuthenticationError", "DefaultCredentialsError", "RefreshError"}
_PASSING_STATUSES = (408, 409, 429, 499)


class DeniedError(UnavailableError):
    """The store refused the credentials, or there are none."""


def classify(
    error: Exception, place: str, extra: StorageOptions, *, is_connected: bool
) -> Exception:
    text = without_secrets(extra.hidden_in(str(error)))
    reason = " ".join(text.split())[:300] or type(error).__name__
    if not is_connected and isinstance(error, ImportError):
        return UsageError(f"{place}: {reason}", "Install that package beside runsync.")
    if not is_connected and isinstance(error, ValueError | TypeError):
        remedy = "Check the URL's scheme, and that store's settings."
        if reason.startswith("Protocol not known"):
            remedy += " A named store is written NAME:PATH, without the slashes."
        return UsageError(f"{place}: {reason}", remedy)
    if _is_denial(error):
        return DeniedError(
            f"{place}: access was denied: {reason}",
            "Check the credentials and their access: runsync lists, reads and creates objects, "
            "and prune and rm delete them.",
        )
    status = _status_of(error)
    is_refusal = 400 <= status < 500 and status not in _PASSING_STATUSES
    if is_refusal or isinstance(error, NotImplementedError) or _is_bad_request(error):
        return UnavailableError(f"{place}: {reason}", "Check the URL, and your access to it.")
    return TransientError("no answer in time" if isinstance(error, TimeoutError) else reason)


def _is_denial(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or _status_of(error) in (401, 403)
        or any(kind.__name__ in _NO_CREDENTIALS for kind in type(error).__mro__)
        # gcsfs raises a plain OSError for 403.
        or (isinstance(error, OSError) and str(error).startswith("Forbidden"))
    )


def _is_bad_request(error: Exception) -> bool:
    return isinstance(error, ValueError) and str(error).startswith(("Bad Request", "Bucket is"))


def _status_of(error: Exception) -> int:
    """The HTTP status, which Azure calls `status_code` and gcsfs `code`; else 0."""
    statuses = (getattr(error, name, None) for name in ("status_code", "code"))
    return next((status for status in statuses if isinstance(status, int)), 0)
