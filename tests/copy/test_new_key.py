"""A copy under a new key, and repairs from any copy."""

import os
import random

import pytest

import runsync
from syncer.format.cipher import NONCE_SIZE, AesGcm
from tests.support import cli
from tests.support.copies import (
    NEW,
    OLD,
    assert_holds,
    calls_made,
    listed,
    new_password,
    only,
    push_versions,
)
from tests.support.runs import add_history, flip_bit, packs, tree, warning

SOURCES = {"plain": {}, "encrypted": {"encrypt": True, "store": OLD}}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_new_key_takes_the_whole_history_and_follows_it(
    run, store, dest, tmp_path, monkeypatch, kind
):
    def copy():
        return only(runsync.copy(store, dest, new_password_file=file, store=old))

    def seal(cipher, data, place):
        nonces.append((sealed := real(cipher, data, place))[:NONCE_SIZE])
        return sealed

    file, old, nonces, real = new_password(tmp_path), SOURCES[kind].get("store"), [], AesGcm.seal
    monkeypatch.setattr(AesGcm, "seal", seal)
    add_history(run, 2000, 1000)
    (run / "secret").write_bytes(secret := random.randbytes(5000))
    (run / "zeros").write_bytes(bytes(600_000))
    versions = push_versions(run, store, 3, **SOURCES[kind])
    runsync.prune(store, keep_last=2, store=old)
    del versions[1]
    first = copy()
    assert (first.copied, first.encrypted, first.new_key) == ([2, 3], True, True)
    assert copy().bytes_sent == 0

    versions |= push_versions(run, store, 2, **SOURCES[kind])
    held, calls = {str(pack) for pack in packs(dest)}, calls_made(monkeypatch)
    assert copy().bytes_sent < 600_000
    again = [key for method, key in calls if method == "read_back" and key in held]
    assert sum(os.path.getsize(key) for key in again) < 1_500_000  # to place a frame cut anew
    assert listed(dest, NEW) == listed(store, old)
    assert_holds(dest, versions, NEW)
    assert len(set(nonces)) == len(nonces)
    assert not any(secret[:64] in file.read_bytes() for file in dest.glob("*/*"))
    with pytest.raises(runsync.WrongPasswordError):
        runsync.log(dest, store=OLD)
    with pytest.raises(runsync.WrongPasswordError) as refused:
        runsync.copy(store, dest, store=OLD)
    assert "--new-password-file" in refused.value.remedy

    runsync.prune(dest, keep_last=1, grace=0, store=NEW)
    add_history(run)
    assert runsync.push(run, dest, store=NEW).bytes_sent < 600_000
    assert_holds(dest, {5: versions[5], 6: tree(run, times=False)}, NEW)


def test_the_old_key_opens_no_piece_of_the_copy(run, store, dest, tmp_path):
    from runsync._api.arguments import open_remote
    from syncer.format.frames import open_frame
    from syncer.format.stored_manifest import read_index
    from syncer.repository.repository import open_repository

    push_versions(run, store, 1, encrypt=True, store=OLD)
    runsync.copy(store, dest, new_password_file=new_password(tmp_path), store=OLD)
    old, new = (open_repository(open_remote(*each)) for each in ((store, OLD), (dest, NEW)))
    assert old.cipher.key.derivation.salt != new.cipher.key.derivation.salt
    for chunk in read_index(new.head.newest, new.pack_reader(1).read).contents.chunks.values():
        stored = (dest / "packs" / chunk.pack).read_bytes()[chunk.offset :][: chunk.length]
        assert open_frame(stored, chunk, new.cipher)
        assert open_frame(stored, chunk, old.cipher) is None


def test_a_copy_never_has_a_weaker_key_than_was_asked_for(run, store, dest, tmp_path):
    file = new_password(tmp_path)
    push_versions(run, plain := tmp_path / "plain", 1)
    runsync.copy(plain, store, new_password_file=file)
    runsync.copy(store, dest, store=NEW)
    assert warning(only(runsync.copy(plain, tmp_path / "still", store=NEW))) == {"not-encrypted"}
    (tmp_path / "empty").write_text("\n")
    before = tree(tmp_path)
    for source, target, options, cause in [
        (store, plain, {}, "stored unencrypted"),
        (store, dest, {"new_password_file": file}, "same key"),
        (store, tmp_path / "x", {"new_password_file": tmp_path / "empty"}, "is empty"),
        (store, tmp_path / "x", {"new_password_file": tmp_path / "none"}, "cannot be read"),
    ]:
        with pytest.raises(runsync.UsageError, match=cause):
            runsync.copy(source, target, store=NEW, **options)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("rekeyed", [False, True])
def test_a_scrub_heals_every_pack_from_a_copy(run, store, dest, tmp_path, kind, rekeyed):
    old, file = SOURCES[kind].get("store"), new_password(tmp_path) if rekeyed else None
    (run / "large").write_bytes(random.randbytes(2_700_000))
    versions = push_versions(run, store, 3, **SOURCES[kind])
    runsync.copy(store, dest, new_password_file=file, store=old)
    runsync.prune(dest, keep_last=3, grace=0, store=NEW if rekeyed else old)
    flipped, cut, *gone = everything = packs(store)
    flip_bit(flipped)
    cut.write_bytes(cut.read_bytes()[:1000])
    for pack in gone:
        pack.unlink()
    assert only(runsync.scrub(store, store=old)).damaged_snapshots == [3, 2, 1]

    options = {"repair_from": dest, "store": old, "repair_store": NEW if rekeyed else None}
    before = tree(store)
    planned = only(runsync.scrub(store, dry_run=True, **options))
    assert (planned.exit_code, bool(planned.repaired_packs), tree(store)) == (1, True, before)
    healed = only(runsync.scrub(store, sample=1, **options))
    assert (healed.exit_code, healed.recorded) == (0, True)
    assert healed.repaired_packs == sorted(pack.name for pack in everything)
    assert {verdict for *_, verdict in listed(store, old)} == {"resumable"}
    assert_holds(store, versions, old)


def test_a_scrub_says_what_it_could_not_heal(run, store, dest):
    (run / "large").write_bytes(random.randbytes(4_200_000))
    push_versions(run, store, 1)
    runsync.copy(store, dest)
    elsewhere, same_place, absent, *_ = (pack.name for pack in packs(store))
    for name in (elsewhere, same_place, absent):
        flip_bit(store / "packs" / name, 200_000)
    flip_bit(dest / "packs" / elsewhere, 900_000)
    flip_bit(dest / "packs" / same_place, 200_001)
    (dest / "packs" / absent).unlink()
    result = only(runsync.scrub(store, repair_from=dest))
    assert (result.exit_code, result.repaired_packs) == (1, [elsewhere])
    assert result.damaged_packs == sorted([same_place, absent])
    assert {f.message for f in result.findings} >= {
        f"pack {same_place} was not repaired: it is damaged in {dest} too",
        f"pack {absent} was not repaired: {dest} does not have it",
    }


def test_the_source_heals_a_rekeyed_copy(run, store, dest, tmp_path):
    versions = push_versions(run, store, 1, 1_500_000)
    runsync.copy(store, dest, new_password_file=new_password(tmp_path))
    packs(dest)[0].unlink()
    assert len(only(runsync.scrub(dest, repair_from=store, store=NEW)).repaired_packs) == 1
    assert_holds(dest, versions, NEW)


def test_a_password_may_come_through_a_pipe(pushed, store, dest, tmp_path):
    def with_pipe(*arguments):
        reader, writer = os.pipe()
        os.write(writer, NEW.password.encode())
        os.close(writer)
        with open(reader):
            cli.runsync(*arguments, f"/dev/fd/{reader}", pass_fds=[reader])

    with_pipe("copy", store, dest, "--new-password-file")
    with_pipe("copy", dest, tmp_path / "third", "--password-file")
    assert listed(tmp_path / "third", NEW) == listed(store)
    runsync.copy(store, tmp_path / "other-key", new_password_file=new_password(tmp_path))
    with_pipe("scrub", dest, "--repair-from", tmp_path / "other-key", "--password-file")


def test_a_copy_that_its_own_password_cannot_open_is_refused(run, store, dest):
    push_versions(run, store, 1, encrypt=True, store=OLD)
    runsync.copy(store, dest, store=OLD)
    with pytest.raises(runsync.UsageError, match="its own password does not open it"):
        runsync.copy(store, dest, store=OLD, dest_store=NEW)
    assert only(runsync.copy(store, dest, store=OLD, dest_store=OLD)).outcome == "unchanged"


def test_a_repair_names_a_mistake_in_its_arguments(run, store, dest, tmp_path):
    runsync.push(run, store / "a")
    runsync.copy(store, dest, new_password_file=new_password(tmp_path))
    packs(store / "a")[0].unlink()
    assert "both a prefix" in only(runsync.scrub(store / "a", repair_from=dest)).findings[-1].remedy
    runsync.push(run, store / "b")
    runsync.copy(store / "b", dest / "b", new_password_file=new_password(tmp_path))
    damaged, sound = runsync.scrub(store, repair_from=dest).runs
    assert "--repair-password-file" in sound.error.remedy
    assert "--repair-password-file" in damaged.result.findings[-1].remedy
    assert (damaged.exit_code, damaged.result.recorded) == (1, True)
    assert runsync.scrub(store, repair_from=tmp_path / "nowhere").exit_code == 1
    with pytest.raises(runsync.NotFoundError, match="nowhere"):
        runsync.scrub(store / "b", repair_from=tmp_path / "nowhere")


def test_a_password_that_encrypts_nothing_points_to_the_flag_that_does(pushed, store, dest):
    (found,) = only(runsync.copy(store, dest, store=NEW)).findings
    assert (found.code, "--new-password-file" in found.remedy) == ("not-encrypted", True)
