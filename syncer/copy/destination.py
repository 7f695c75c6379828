"""Open a copy's destination, and choose the key that the copy has there."""

from contextlib import suppress
from pathlib import PurePosixPath

from manifests.base.errors import ConflictError, UnavailableError, UsageError
from manifests.base.text import command
from manifests.base.workers import Pool
from syncer.format.cipher import Cipher, WrappedKey
from syncer.format.records import MAX_ENVELOPE_SIZE
from syncer.repository.keys import PasswordRequiredError, WrongPasswordError
from syncer.repository.log import NEW_KEY
from syncer.repository.nesting import foreign_name, refuse_run_above
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository, open_repository
from syncer.stores.base import MissingKeyError
from syncer.stores.store import Store


def refuse_overlap(source: Store, dest: Store) -> None:
    """The same URL at two endpoints is two places."""
    places = {(s.address.service, s.s3.profile, s.s3.endpoint_url) for s in (source, dest)}
    if len(places) > 1:
        return
    one, other = PurePosixPath(source.address.path), PurePosixPath(dest.address.path)
    if one == other:
        raise UsageError(f"SOURCE and DEST are both {source.url}", "Copy it to another URL.")
    if one.is_relative_to(other) or other.is_relative_to(one):
        inner, outer = (source, dest) if one.is_relative_to(other) else (dest, source)
        raise UsageError(
            f"{inner.url} lies inside {outer.url}", "Choose a DEST that is apart from SOURCE."
        )


def open_destination(remote: Remote, source: Repository) -> Repository:
    """A copy that has the source's key opens without a password of its own."""
    try:
        dest = open_repository(remote, source.cipher)
    except (PasswordRequiredError, WrongPasswordError) as error:
        if not remote.store.options.named:  # else the remedy names the store's own setting
            error.remedy = "DEST has a key of its own: give its password with --new-password-file."
        raise
    if dest.head.unreadable:
        raise ConflictError(
            f"Not copied to {dest.url}: its record {dest.head.number} is damaged, and may be "
            "somebody's newer work",
            "Nothing was changed. Copy to another URL.",
        )
    if not dest.head.is_reserved:  # else it is a fork of the source's, and half copied
        dest.refuse_fork()
    return dest


def refuse_occupied(remote: Remote, source: Repository) -> None:
    store = remote.store
    with Pool(1) as pool:
        nesting = pool.submit(refuse_run_above, store)
        foreign = foreign_name(store, store.children(20))
        nesting.result()
    if foreign:
        better = store.child_as_typed(source.store.address.name)
        raise UsageError(
            f"{store.url} already holds other things, such as {foreign}",
            f"A URL names one run: {command('runsync', 'copy', source.store.as_typed, better)}",
        )


def refuse_weaker_key(source: Repository, dest: Repository, *, new_key: bool) -> None:
    """The first record fixes a run's key, so an existing copy cannot be given another."""
    if not dest.is_encrypted and (
        new_key or source.is_encrypted or dest.store.options.must_encrypt
    ):
        raise UsageError(
            f"{dest.url} is stored unencrypted, and this copy must be encrypted",
            "Encryption is fixed by the first copy: copy to a new URL.",
        )
    if not dest.is_encrypted or dest.cipher.key != source.cipher.key:
        return
    if new_key:
        raise UsageError(
            f"{dest.url} has the same key as {source.url}, so the old password opens it",
            "A key is fixed by the first copy: copy to a new URL.",
        )
    if has_own_password(dest.remote, source):
        raise UsageError(
            f"{dest.url} has the same key as {source.url}, so its own password does not open it",
            "A key is fixed by the first copy: give DEST the password of SOURCE, "
            "or copy to a new URL.",
        )


def has_own_password(remote: Remote, source: Repository) -> bool:
    """Whether the destination's settings ask for a password that would not open the source."""
    options, keyring = remote.store.options, remote.keyring
    if source.is_encrypted:
        return keyring.is_for_this_store and keyring.password != source.remote.keyring.password
    named = options.named
    has_one = named and (named.password_file or named.password_command)
    return options.must_encrypt or bool(has_one and keyring.is_for_this_store)


def new_cipher(remote: Remote, source: Repository, *, dry_run: bool) -> Cipher:
    """The key waits in the store until a record has it, so that a killed copy can carry on."""
    if (key := _waiting_key(remote)) and key != source.cipher.key:
        with suppress(WrongPasswordError):
            return remote.keyring.unlock(key, remote.url)
    cipher = remote.keyring.new_cipher(remote.url)
    if cipher.key and not dry_run:
        remote.store.write(NEW_KEY, cipher.key.model_dump_json().encode())
    return cipher


def holds_key(dest: Repository) -> bool:
    """False if another first copy has chosen a key since. All must end up with the same one."""
    return _waiting_key(dest.remote) == dest.cipher.key


def _waiting_key(remote: Remote) -> WrappedKey | None:
    with suppress(MissingKeyError, ValueError):
        return WrappedKey.model_validate_json(remote.store.read(NEW_KEY, 0, MAX_ENVELOPE_SIZE))
    return None


def forget_new_key(remote: Remote) -> None:
    with suppress(UnavailableError):  # the credentials may not delete, and every record has it too
        remote.store.delete([NEW_KEY])
