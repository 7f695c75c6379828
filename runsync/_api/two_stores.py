"""The options of a command that joins two stores."""

from dataclasses import replace

from runsync._api.arguments import StrPath
from runsync._api.lookalikes import expand
from syncer.stores.address import Address
from syncer.stores.options import StoreOptions


def options_for_both(
    url: StrPath, other: StrPath, store: StoreOptions | None, other_store: StoreOptions | None
) -> tuple[StoreOptions, StoreOptions]:
    """Give each of `store`'s options to the sides that it fits, and that have none of their own."""
    store, (other_url, named) = store or StoreOptions(), expand(other)
    service, other_service = (Address.parse(u).service for u in (expand(url).url, other_url))
    own = _without_s3(store) if service != "s3://" and other_service == "s3://" else store
    if other_store is not None:
        return own, replace(other_store, limit_rate=other_store.limit_rate or store.limit_rate)
    shared = _without_s3(store) if service == "s3://" and other_service != "s3://" else store
    if not service:
        own = replace(own, storage_options=None) if other_service else own
    elif named or service != other_service:
        shared = replace(shared, storage_options=None)
    if named and service == "s3://":
        shared = replace(shared, profile=None, endpoint_url=None)
    if named and (named.password_file or named.password_command):
        shared = replace(shared, password=None, password_file=None)
    return own, shared


def _without_s3(options: StoreOptions) -> StoreOptions:
    return replace(
        options, profile=None, endpoint_url=None, sse=None, sse_kms_key_id=None, storage_class=None
    )
