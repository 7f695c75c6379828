"""Set up s3fs's client: where its credentials come from, and the hooks that adjust requests."""

import getpass
import logging
import os
import ssl
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urljoin, urlsplit

from aiobotocore.session import AioSession
from botocore.exceptions import BotoCoreError
from botocore.utils import parse_timestamp
from s3fs import S3FileSystem

from manifests.base.errors import UsageError
from syncer.stores.options import S3Options
from syncer.stores.retrying import RetryPolicy
from syncer.stores.s3.errors import NoTerminalError

_CONNECTIONS = 64
_SERVICES = ["s3", "sts", "sso", "sso-oidc", "signin"]  # all but s3 provide credentials
# fsspec fills in any of these that is not given, from FSSPEC_S3_* and its own config files.
_NO_FSSPEC_KEYS = dict.fromkeys(("key", "secret", "token", "username", "password", "anon"))
_SIGN_IN_KEYS = ("key", "secret", "token", "anon", "use_ssl")

# Without a handler, Python would print the traceback that it logs when credentials fail.
logging.getLogger("aiobotocore").addHandler(logging.NullHandler())


def filesystem(options: S3Options, retry_policy: RetryPolicy, extra: dict[str, Any]) -> Any:
    """`extra` is the user's storage_options, whose profile and endpoint are in `options` too."""
    region = os.environ.get("AWS_REGION")  # the AWS CLI reads it; botocore does not
    client = {"region_name": region} if region else {}
    client.update(extra.get("client_kwargs") or {})
    client.pop("endpoint_url", None)
    config = extra.get("config_kwargs") or {}
    sign_in = {key: extra[key] for key in _SIGN_IN_KEYS if key in extra}
    return S3FileSystem(
        session=_session(options.profile),
        endpoint_url=options.endpoint_url,
        client_kwargs=client,
        config_kwargs={
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": _CONNECTIONS,
            "read_timeout": None,
            "connect_timeout": retry_policy.call_seconds,
            # Several stores reject the default checksums. Our read-back check covers more.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **config,
            "s3": {"payload_signing_enabled": False, **config.get("s3", {})},
        },
        use_listings_cache=False,
        skip_instance_cache=True,
        **{**(_NO_FSSPEC_KEYS if options.profile or "key" in extra else {}), **sign_in},
    )


async def signed_in_client(fs: Any) -> Any:
    """Get the credentials ahead of a request, so that their failure is not taken for its own."""
    client = await fs.set_session()
    if credentials := client._get_credentials():
        await credentials.get_frozen_credentials()
    return client


def prepare(client: Any, fs: Any) -> None:
    """Call this once for each client, before its first request."""
    if client.meta.endpoint_url.startswith("https:"):
        _require_usable_ca_bundle(fs.session.get_config_variable("ca_bundle"))
    client.meta.events.register("before-sign.s3", _drop_expect_header)
    client.meta.events.register("before-call.s3.HeadBucket", _forbid_redirect)
    client.meta.events.register_first("needs-retry.s3", _report_redirect)


def _session(profile: str | None) -> Any:
    session = AioSession(profile=profile)

    def credential_providers() -> Any:
        providers = session._create_credential_resolver()
        providers.get_provider("assume-role")._prompter = _ask_for_mfa_code
        return providers

    session.lazy_register_component("credential_provider", credential_providers)
    parsers = session.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=_parse_time)
    with suppress(BotoCoreError):  # creating the client raises the same error, and reports it
        # Otherwise botocore scans the folders of all AWS services, which slows start-up.
        loader = session.get_component("data_loader")
        loader.list_available_services = lambda type_name: _SERVICES
    return session


def _parse_time(text: Any) -> Any:
    """botocore's own parser takes any form, and most of the time that a listing costs."""
    with suppress(ValueError, AttributeError):
        if text.endswith("Z"):
            return datetime.fromisoformat(text)
        if text.endswith(" GMT"):
            return parsedate_to_datetime(text)
    return parse_timestamp(text)


def _ask_for_mfa_code(prompt: str) -> str:
    """Without a terminal, getpass would wait on standard input, which may be the agent's."""
    try:
        os.close(os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY))
    except OSError:
        raise NoTerminalError("it needs an MFA code, and there is no terminal to ask on") from None
    return getpass.getpass(prompt)


def _drop_expect_header(request: Any, **_: object) -> None:
    """Do not wait for `100 Continue`, which costs a round trip and has no timeout."""
    del request.headers["Expect"]


def _forbid_redirect(context: dict[str, Any], **_: object) -> None:
    """Stop HeadBucket from following redirects: one that names no region would loop forever."""
    context.setdefault("s3_redirect", {})["redirected"] = True


def _report_redirect(response: Any, **_: object) -> None:
    """Make an error say where a redirect led.

    Under older aiobotocore, aiohttp follows a redirect without the signature, and is denied.
    Once botocore sees the redirect itself, it signs the request again for the bucket's region.
    """
    if response is None:
        return
    http, parsed = response
    if http.status_code not in (307, 401, 403):
        return
    first = (*http.raw.history, http.raw)[0]
    if location := first.headers.get("Location"):
        target = urlsplit(urljoin(str(first.url), location))
        http.status_code = first.status
        parsed["Error"] = {"Code": "Redirect", "Message": f"to {target.scheme}://{target.netloc}"}
        parsed["ResponseMetadata"].update(
            HTTPStatusCode=first.status,
            HTTPHeaders={name.lower(): value for name, value in first.headers.items()},
        )


def _require_usable_ca_bundle(path: str | None) -> None:
    try:
        if path:
            ssl.create_default_context(cafile=path)
    except OSError as error:
        raise UsageError(
            f"The CA bundle {path} cannot be used: {error.strerror}",
            "Point AWS_CA_BUNDLE, or the profile's ca_bundle, at a file of PEM certificates.",
        ) from None
