"""Translate S3 failures into runsync's errors, and decide which are worth retrying."""

import os
from collections.abc import Callable, Mapping, Sequence

from botocore import exceptions as aws

from manifests.base.errors import RunsyncError, UnavailableError, UsageError
from manifests.base.text import command, without_secrets
from syncer.stores.base import CreateUnsupportedError, DeniedError, KeyExistsError, MissingKeyError
from syncer.stores.options import S3Options
from syncer.stores.retrying import TransientError

_THROTTLING_CODES = {
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
}
_TRANSIENT_CODES = _THROTTLING_CODES | {
    "BadDigest",
    "IDPCommunicationError",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "RequestTimeoutException",
    "ServiceUnavailable",
    "SlowDownRead",
    "SlowDownWrite",
    "XAmzContentSHA256Mismatch",
}
# 520 to 524 are Cloudflare's, for a server behind it that failed or did not answer.
_TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504, *range(520, 525)}
_NETWORK_ERRORS = (aws.ConnectionError, aws.HTTPClientError, TimeoutError)
_SHORTEST_SECRET = 8  # a shorter secret is a dummy, and masking it would hide ordinary words
_CREDENTIALS = "Check the credentials (--profile, AWS_PROFILE, AWS_ACCESS_KEY_ID)"
_REGION = "Set AWS_REGION to the bucket's region."
_EXPIRED = "Renew the credentials and run the command again; a push reuses what it had sent."
_REDIRECTED = "Set AWS_REGION to the bucket's region, or --endpoint-url to the right address."
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name and the endpoint. runsync creates no buckets.",
    "InvalidAccessKeyId": f"{_CREDENTIALS} and the endpoint.",
    "SignatureDoesNotMatch": f"{_CREDENTIALS}.",
    "ExpiredToken": _EXPIRED,
    "InvalidToken": _EXPIRED,
    "InvalidTokenId": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "PermanentRedirect": _REGION,
    "Redirect": _REDIRECTED,
    "TemporaryRedirect": _REDIRECTED,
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
    """The request needs Content-MD5, as uploads do under object lock."""


class NoTerminalError(Exception):
    pass


def classify(
    error: BaseException, key: str, place: str, options: S3Options, conditional: bool = False
) -> Exception:
    """`place` names the object and the endpoint for the user."""
    if isinstance(error, aws.ClientError):
        return _from_reply(error, key, place, conditional)
    return _from_client(error, place, options)


def classify_sign_in(error: Exception, place: str, options: S3Options) -> Exception:
    """A failure to get credentials is retried only if the network or a busy service caused it."""
    if isinstance(error, TypeError) and "keyword argument" in str(error):
        remedy = "Check client_kwargs and config_kwargs in storage_options."
        return UsageError(f"{place}: {_redacted(error)}", remedy)
    known = classify(error, "", place, options)
    is_reply = isinstance(error, aws.ClientError)
    if isinstance(known, TransientError):
        if is_reply or isinstance(error, _NETWORK_ERRORS):
            return known
    elif not (is_reply or isinstance(error, aws.CredentialRetrievalError)):
        return known
    profile = options.profile or os.environ.get("AWS_PROFILE") or "default"
    export = command("aws", "configure", "export-credentials", "--profile", profile)
    return UnavailableError(
        f"{place}: the AWS profile {profile} gave no credentials: "
        f"{_redacted(error).strip() or type(error).__name__}",
        f'Sign in on a terminal, then go on without --profile: eval "$({export} --format env)"'
        if isinstance(error, NoTerminalError)
        else "Check the profile's credential_process or role_arn, or this machine's role.",
    )


def classify_undeleted(
    failures: Sequence[Mapping[str, str]], describe: Callable[[str], str]
) -> Exception:
    """`failures` are the errors that DeleteObjects reports, one for each key."""
    for failure in failures:
        if (code := failure.get("Code")) not in _TRANSIENT_CODES:
            return UnavailableError(
                f"{describe(failure.get('Key', ''))} could not be deleted: {_redacted(code)}",
                "Use a key that has s3:DeleteObject, and check for an object lock.",
            )
    return TransientError(f"not all objects were deleted: {failures[0]['Code']}")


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
    asks_for_md5 = code == "MissingContentMD5" or (
        status == 400 and code not in _TRANSIENT_CODES and "content-md5" in message.lower()
    )
    if asks_for_md5 and operation in ("PutObject", "DeleteObjects"):
        return ChecksumRequiredError()
    if code == "InvalidObjectState":
        return _archived(key, place)
    if code in _TRANSIENT_CODES or status in _TRANSIENT_STATUSES:
        return TransientError(f"{status} {code.removeprefix(str(status))}".strip())
    is_denied = code in ("AccessDenied", "403")
    remedy = _REMEDIES.get("AccessDenied" if is_denied else code, "Check the URL and endpoint.")
    if is_denied and operation == "CreateSession":
        remedy = f"{_CREDENTIALS} and their policy: this bucket needs s3express:CreateSession."
    kind = DeniedError if is_denied else UnavailableError
    return kind(f"{place}: {code or status}: {message}".rstrip(": "), remedy)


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
    if isinstance(error, aws.MissingDependencyException):
        return UsageError(
            f"{place}: `aws login` profiles and multi-region access points need the awscrt package",
            "Install it beside runsync: pip install 'botocore[crt]'",
        )
    if isinstance(error, aws.SSOError | aws.TokenRetrievalError | aws.LoginError):
        profile = ("--profile", options.profile) if options.profile else ()
        sso = () if isinstance(error, aws.LoginError) else ("sso",)
        login = command("aws", *sso, "login", *profile)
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
