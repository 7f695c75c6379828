"""Whether the runs under a prefix are encrypted, so that a new one can follow them."""

from contextlib import suppress

from manifests.base.errors import NotResumableError, UnavailableError, UsageError
from syncer.repository.keys import PasswordRequiredError, WrongPasswordError
from syncer.repository.log import OWN_NAMES, is_run
from syncer.repository.remote import Remote
from syncer.repository.repository import open_repository
from syncer.stores.address import Address
from syncer.stores.store import Store

_FOLDERS_TRIED = 8
# Jobs that start together have no run yet, and must not hide the runs beside them.
_STARTING_JOBS_PASSED = 256


def neighbours_are_encrypted(remote: Remote) -> bool:
    """False unless the run at this URL is new."""
    address = remote.store.address
    parent = address.path.rpartition("/")[0]
    if not parent or is_run(remote.store):
        return False
    # The credentials may cover only the run itself, and a neighbour's damage is not this run's.
    with suppress(UnavailableError, NotResumableError, OSError):
        prefix = Store(Address(address.service, parent), remote.store.options)
        return holds_encrypted_run(Remote(prefix, remote.keyring))
    return False


def holds_encrypted_run(prefix: Remote) -> bool:
    """Looks at a few runs. Raises if a password is given, and is wrong for all that were tried."""
    wrong, level, tried = None, [""], 0
    may_pass = _STARTING_JOBS_PASSED if prefix.keyring.is_given else 0
    while level and tried < _FOLDERS_TRIED:
        tried += 1
        with suppress(UsageError):
            remote = prefix.below(name := level.pop())
            try:
                repository = open_repository(remote)
            except PasswordRequiredError:
                return True
            except WrongPasswordError as error:
                wrong = error
                continue
            if repository.is_encrypted:
                return True
            if repository.head.number:
                continue
            if not set(children := remote.store.children()) <= OWN_NAMES:
                level += [f"{name}/{c}".strip("/") for c in children if c[-1] == "/"]
            elif may_pass:
                tried, may_pass = tried - 1, may_pass - 1
    if wrong is not None:
        raise wrong
    return False
