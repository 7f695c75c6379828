"""Restore the newest snapshot of a downloaded store, from docs/format.md alone.

    pip install blake3 zstandard cryptography
    python restore_without_runsync.py STORE DIR

An encrypted store takes its password from RUNSYNC_PASSWORD. Attached roots land in DIR.ROOT.
"""

import base64
import json
import os
import re
import sys
from functools import lru_cache
from pathlib import Path

import zstandard
from blake3 import blake3


def require(condition, problem):
    if not condition:
        sys.exit(f"cannot restore: {problem}")


def decrypt(key, sealed, place):
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(key).decrypt(sealed[:12], sealed[12:], place.encode())


def unwrap(key):
    from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

    how = key["derivation"]
    wrapper = Argon2id(
        salt=bytes.fromhex(how["salt"]),
        length=32,
        iterations=how["iterations"],
        lanes=how["lanes"],
        memory_cost=how["memory_kib"],
    ).derive(os.environb[b"RUNSYNC_PASSWORD"])
    return decrypt(wrapper, bytes.fromhex(key["wrapped"]), "key")


def newest_record(store):
    """Returns the record's body, and the run's key if it has one."""
    files = sorted((store / "log").glob("[0-9]" * 12 + "*.json"))
    require(files, f"{store} holds no run")
    file, *rivals = (each for each in files if each.name[:12] == files[0].name[:12])
    require(not rivals, f"the log has forked at {file.name[:12]}; in a copy, keep one such record")
    first, second, _ = file.read_bytes().splitlines(keepends=True)
    record = json.loads(file.read_bytes())
    require(blake3(first + second).hexdigest() == record["blake3"], f"{file} is damaged")
    is_known = record["format"] == 1 and set(record["requires"]) <= {"aes-256-gcm", "aside"}
    require(is_known, "unknown format")
    if "key" not in record:
        return record["body"], None
    key = unwrap(record["key"])
    place = f"log/{999_999_999_999 - int(file.name[:12])}@{blake3(first).hexdigest()}"
    return json.loads(decrypt(key, base64.b64decode(record["body"]), place)), key


def real_name(text):
    """NUL and two hex digits stand for a byte that is not UTF-8."""
    raw = re.sub(rb"\0([89a-f][0-9a-f])", lambda m: bytes.fromhex(m[1].decode()), text.encode())
    return os.fsdecode(raw)


def restore(store, target):
    body, key = newest_record(store)

    @lru_cache(16)
    def frame(pack, offset, length):
        require(re.fullmatch("[0-9a-f]{32}", pack), "a pack has an invalid name")
        with (store / "packs" / pack).open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        data = decrypt(key, data, f"packs/{pack}@{offset}") if key else data
        require(0 < zstandard.frame_content_size(data) <= 2**20, f"pack {pack} is damaged")
        return zstandard.decompress(data)

    def chunk(digest, pack, offset, length, skip, size):
        data = frame(pack, offset, length)[skip : skip + size]
        require(blake3(data).hexdigest() == digest, f"pack {pack} is damaged")
        return data

    def stream(chunks):
        lines = b"".join(chunk(*each) for each in chunks).splitlines()
        return [item for line in lines for item in json.loads(line)]

    root = json.loads(b"".join(chunk(*each) for each in body["newest"]["root"]))
    rows = stream(root["chunks"])
    chunks_of = {row[0]: [row] for row in rows}
    chunks_of |= {digest: rows[at : at + n] for digest, (at, n) in root["files"].items()}

    target.mkdir()
    made = []
    for entry in stream(root["entries"]):
        attached, _, below = real_name(entry["path"]).rpartition("://")
        top = target.with_name(f"{target.name}.{attached}") if attached else target
        path = top / below
        require(path.resolve().is_relative_to(top) and path != top, f"{below!r} leads outside")
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry["kind"] == "directory":
            path.mkdir(exist_ok=True)
        elif entry["kind"] == "link":
            path.symlink_to(real_name(entry["target"]))
        else:
            hasher = blake3()
            with path.open("xb") as file:
                for row in chunks_of[entry["blake3"]] if entry.get("size") else ():
                    hasher.update(data := chunk(*row))
                    file.write(data)
            require(hasher.hexdigest() == entry["blake3"], f"{below!r} is damaged")
        made.append((path, entry))
    for path, entry in reversed(made):
        if entry["kind"] != "link":
            path.chmod(entry["mode"] & 0o1777)
        os.utime(path, ns=(entry["mtime_ns"],) * 2, follow_symlinks=False)
    newest = body["newest"]
    is_damaged = any(first <= newest["record"] <= last for first, last in body.get("damaged", []))
    verdict = "not-resumable" if is_damaged else newest["verdict"]
    print(f"Restored snapshot {newest['number']}, marked {verdict}")


if __name__ == "__main__":
    require(len(sys.argv) == 3, "give STORE and DIR")
    restore(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
