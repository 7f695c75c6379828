"""Translate S3 failures into runsync's errors, and decide which are worth retrying."""

import os

from botocore import exceptions as aws

from manifests.base.errors import RunsyncError, UnavailableError, UsageError
from manifests.base.text import command, without_secrets
from syncer.stores.base import CreateUnsupportedError, KeyExistsError, MissingKeyError
from syncer.stores.options import S3Options
from syncer.stores.retrying import TransientError

_TRANSIENT_CODES = {
    "BadDigest",
    "IncompleteBody",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "XAmzContentSHA256Mismatch",
}
_TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_SHORTEST_SECRET = 8  # a shorter secret is a dummy, and masking it would hide ordinary words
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
    "TokenRefreshRequired": _EXPIRED,
    "PermanentRedirect": _REGION,
    "AuthorizationHeaderMalformed": _REGION,
    "IllegalLocationConstraintException": _REGION,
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
    """The bucket requires a checksum with each upload, as those with object lock do."""


def classify(
    error: BaseException, key: str, place: str, options: S3Options, conditional: bool = False
) -> Exception:
    """`place` names the object and the endpoint for the user."""
    if isinstance(error, aws.ClientError):
        return _from_reply(error, key, place, conditional)
    return _from_client(error, place, options)


def _from_reply(error: aws.ClientError, key: str, place: str, conditional: bool) -> Exception:
    details, operation = error.response.get("Error", {}), error.operation_name
    code, message = _redacted(details.get("Code")), _redacted(details.get("Message"))
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # A HEAD reply has no body to hold an error code. Any other bare 404 comes from a gateway.
    if (operation, code) in (("GetObject", "NoSuchKey"), ("HeadObject", "404")):
        return MissingKeyError(key)
    if status == 404 and code in ("", "404"):
        return TransientError("404, but not from an S3 server")
    if conditional and status == 412:
        return KeyExistsError(key)
    if conditional and (status == 501 or code == "NotImplemented"):
        return CreateUnsupportedError(key)
    if status == 416 and operation == "GetObject":
        return RangeBeyondEndError()
    asks_for_md5 = code == "InvalidRequest" and "content-md5" in message.lower()
    if operation == "PutObject" and (asks_for_md5 or code == "MissingContentMD5"):
        return ChecksumRequiredError()
    if code == "InvalidObjectState":
        return _archived(key, place)
    if code in _TRANSIENT_CODES or status in _TRANSIENT_STATUSES:
        return TransientError(f"{status} {code.removeprefix(str(status))}".strip())
    remedy = _REMEDIES.get("AccessDenied" if code == "403" else code, "Check the URL and endpoint.")
    return UnavailableError(f"{place}: {code or status}: {message}".rstrip(": "), remedy)


def _archived(key: str, place: str) -> UnavailableError:
    bucket, _, path = key.partition("/")
    restore = ("aws", "s3api", "restore-object", "--bucket", bucket, "--key", path)
    return UnavailableError(
        f"{place} is archived",
        f"Restore it and every other archived object under s3://{key.rpartition('/')[0]}/ "
        f"and then try again: {command(*restore, '--restore-request', 'Days=7')}",
    )


def _redacted(text: object) -> str:
    """Mask secrets, because servers and libraries quote the request in their error messages."""
    shown = without_secrets(str(text or ""))
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        if len(secret := os.environ.get(name, "").strip()) >= _SHORTEST_SECRET:
            shown = shown.replace(secret, "***")
    return shown[:300]


def _from_client(error: BaseException, place: str, options: S3Options) -> Exception:
    reason = _redacted(error) or type(error).__name__
    if isinstance(error, RunsyncError | TransientError):
        return error
    if isinstance(error, _BAD_CONFIGURATION) or reason.startswith("Invalid endpoint"):
        return UsageError(f"{place}: {reason}", "Check the URL, --profile and --endpoint-url.")
    if isinstance(error, aws.NoCredentialsError):
        return UnavailableError(
            f"{place}: no AWS credentials were found",
            "Pass --profile, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    if isinstance(error, aws.SSOError | aws.TokenRetrievalError):
        profile = ("--profile", options.profile) if options.profile else ()
        login = command("aws", "sso", "login", *profile)
        return UnavailableError(f"{place}: {reason}", f"Sign in again: {login}")
    if isinstance(error, aws.CredentialRetrievalError):
        return UnavailableError(
            f"{place}: {reason}", "Check the profile's credential_process, or this machine's role."
        )
    if "CERTIFICATE_VERIFY_FAILED" in f"{error} {error.__context__}":
        return UnavailableError(
            f"{place}: the server's certificate is not trusted",
            "For a private CA, set AWS_CA_BUNDLE to its certificate.",
        )
    if isinstance(error, aws.EndpointConnectionError):
        return TransientError("could not connect")
    return TransientError("no answer in time" if isinstance(error, TimeoutError) else reason)
