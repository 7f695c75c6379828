"""The options of a command that joins two stores."""

from dataclasses import fields, replace

from runsync._api.arguments import StrPath
from runsync._api.lookalikes import expand
from syncer.stores.address import Address
from syncer.stores.options import StoreOptions


class OtherStoreFlags(StoreOptions):
    """Flags such as --dest-profile. What they leave unset is decided as it is without them."""


def options_for_both(
    url: StrPath, other: StrPath, store: StoreOptions | None, other_store: StoreOptions | None
) -> tuple[StoreOptions, StoreOptions]:
    """Give each of `store`'s options to the sides that it fits, and that have none of their own."""
    store, (other_url, named) = store or StoreOptions(), expand(other)
    service, other_service = (Address.parse(u).service for u in (expand(url).url, other_url))
    own = _without_s3(store) if service != "s3://" and other_service == "s3://" else store
    if other_store is not None and not isinstance(other_store, OtherStoreFlags):
        return own, replace(other_store, limit_rate=other_store.limit_rate or store.limit_rate)
    shared = _without_s3(store) if service == "s3://" and other_service != "s3://" else store
    if not service:
        own = replace(own, storage_options=None) if other_service else own
    elif named or service != other_service:
        shared = replace(shared, storage_options=None)
    if service == "s3://" and (named or (other_store and other_store.s3)):
        shared = replace(shared, profile=None, endpoint_url=None)
    if named and (named.password_file or named.password_command):
        shared = replace(shared, password=None, password_file=None)
    return own, _with_flags(shared, other_store) if other_store else shared


def _with_flags(options: StoreOptions, flags: StoreOptions) -> StoreOptions:
    given = {each.name: value for each in fields(flags) if (value := getattr(flags, each.name))}
    if flags.password_file:  # a password that was typed is the first store's
        given["password"] = None
    return replace(options, **given)


def _without_s3(options: StoreOptions) -> StoreOptions:
    return replace(
        options, profile=None, endpoint_url=None, sse=None, sse_kms_key_id=None, storage_class=None
    )
