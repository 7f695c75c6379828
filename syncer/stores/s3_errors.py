"""What an S3 failure means. s3fs folds many different ones into the same OSError."""

from typing import Any

from botocore import exceptions as aws

from manifests.errors import RunsyncError, UnavailableError, UsageError
from manifests.text import without_secrets
from syncer.stores.base import CreateUnsupportedError, KeyExistsError, MissingKeyError
from syncer.stores.retrying import PassingError

_PASSING_CODES = {
    "BadDigest",
    "IncompleteBody",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "XAmzContentSHA256Mismatch",
}
_PASSING_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_CREDENTIALS = "Check the credentials (--profile, AWS_PROFILE, AWS_ACCESS_KEY_ID)"
_REGION = "Set AWS_REGION to the bucket's region."
_EXPIRED = "Renew the credentials and run the command again; a push reuses what it had sent."
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name and the endpoint. runsync creates no buckets.",
    "InvalidAccessKeyId": f"{_CREDENTIALS} and the endpoint.",
    "SignatureDoesNotMatch": f"{_CREDENTIALS}.",
    "ExpiredToken": _EXPIRED,
    "InvalidToken": _EXPIRED,
    "InvalidTokenId": _EXPIRED,
    "PermanentRedirect": _REGION,
    "AuthorizationHeaderMalformed": _REGION,
    "InvalidRegion": _REGION,
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "AccessDenied": f"{_CREDENTIALS} and their policy: runsync needs s3:ListBucket and "
    "s3:GetObject, s3:PutObject to push, and s3:DeleteObject to prune.",
}
_BAD_CONFIGURATION = (
    aws.ProfileNotFound,
    aws.ConfigParseError,
    aws.InvalidConfigError,
    aws.InvalidRegionError,
    aws.ParamValidationError,
    aws.PartialCredentialsError,
)


class RangeBeyondEndError(Exception):
    pass


class ChecksumRequiredError(Exception):
    """Buckets with object lock accept no upload without one."""


def classify(error: BaseException, key: str, place: str, *, conditional: bool) -> Exception:
    """`place` names the object and the endpoint for the user."""
    cause = error.__cause__ if isinstance(error.__cause__, aws.ClientError) else error
    if isinstance(cause, aws.ClientError):
        return _from_reply(cause.response, key, place, conditional)
    return _from_client(error, place)


def _from_reply(response: Any, key: str, place: str, conditional: bool) -> Exception:
    details = response.get("Error", {})
    code, message = str(details.get("Code", "")), str(details.get("Message") or "")[:300]
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if code in ("NoSuchKey", "404"):  # the reply to a HEAD has no body to name a code
        return MissingKeyError(key)
    if status == 412:
        return KeyExistsError(key)
    if conditional and (status == 501 or code == "NotImplemented"):
        return CreateUnsupportedError(key)
    if status == 416:
        return RangeBeyondEndError()
    asks_for_md5 = code == "InvalidRequest" and "content-md5" in message.lower()
    if asks_for_md5 or code == "MissingContentMD5":
        return ChecksumRequiredError()
    if code == "InvalidObjectState":
        return UnavailableError(
            f"{place} is archived",
            "Thaw it and the run's other packs (aws s3api restore-object), then try again.",
        )
    if code in _PASSING_CODES or status in _PASSING_STATUSES:
        return PassingError(f"{status} {code}")
    remedy = _REMEDIES.get("AccessDenied" if code == "403" else code, "Check the URL and endpoint.")
    return UnavailableError(f"{place}: {code}: {message}".rstrip(": "), remedy)


def _from_client(error: BaseException, place: str) -> Exception:
    reason = without_secrets(str(error))[:300] or type(error).__name__
    if isinstance(error, RunsyncError | PassingError):
        return error
    if isinstance(error, _BAD_CONFIGURATION) or reason.startswith("Invalid endpoint"):
        return UsageError(f"{place}: {reason}", "Check the URL, --profile and --endpoint-url.")
    if isinstance(error, aws.NoCredentialsError):
        return UnavailableError(
            f"{place}: no AWS credentials were found",
            "Pass --profile, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    if isinstance(error, aws.SSOError | aws.TokenRetrievalError | aws.CredentialRetrievalError):
        return UnavailableError(f"{place}: {reason}", "Sign in again, as with `aws sso login`.")
    if "CERTIFICATE_VERIFY_FAILED" in f"{error} {error.__context__}":
        return UnavailableError(
            f"{place}: the server's certificate is not trusted",
            "For a private CA, set AWS_CA_BUNDLE to its certificate.",
        )
    if isinstance(error, aws.EndpointConnectionError):
        return PassingError("could not connect")
    return PassingError("no answer in time" if isinstance(error, TimeoutError) else reason)
