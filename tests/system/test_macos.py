"""The code for macOS, run against stand-ins for its C library and its tools."""

import ctypes
import fcntl
import os
import sys
from types import SimpleNamespace

import pytest

from manifests.system import disk, machine, processes
from syncer.stores.disk import DiskBackend

F_NOCACHE, F_FULLFSYNC = 48, 51


class Statfs(ctypes.Structure):
    """As <sys/mount.h> declares it, with 64-bit inodes."""

    _fields_ = [
        ("sizes", ctypes.c_uint32 * 2),
        ("counts", ctypes.c_uint64 * 5),
        ("fsid", ctypes.c_int32 * 2),
        ("owner", ctypes.c_uint32),
        ("type", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
        ("subtype", ctypes.c_uint32),
        ("names", ctypes.c_char * (16 + 2 * 1024)),
        ("reserved", ctypes.c_uint32 * 8),
    ]


@pytest.fixture
def calls(monkeypatch):
    """Each fsync and fcntl on a pretended Mac, with the file's inode and size at that time."""
    made = []

    def note(descriptor, call="fsync", *_):
        made.append((call, os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size))

    for module in (disk, machine, processes):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_NOCACHE", F_NOCACHE, raising=False)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", note)
    monkeypatch.setattr(os, "fsync", note)
    monkeypatch.setattr(os, "sync", lambda: pytest.fail("sync may return too early"))
    return made


def test_many_files_are_each_flushed_and_then_the_drive_once(tmp_path, calls):
    files = [tmp_path / str(number) for number in range(40)]
    for file in files:
        file.touch()
    disk.flush_all(files, [tmp_path])
    expected = [("fsync", file.stat().st_ino) for file in files]
    assert [call[:2] for call in calls] == [*expected, (F_FULLFSYNC, tmp_path.stat().st_ino)]


@pytest.mark.parametrize("how", ["bulk", "write", "create"])
def test_what_is_read_back_was_written_past_the_cache(tmp_path, calls, how):
    backend, key = DiskBackend(), str(tmp_path / "store/packs/one")
    if how == "create":
        backend.create(key, b"data")
    else:
        backend.write(key, b"data", bulk=how == "bulk")
    assert backend.read_back(key, 9)[0] == b"data"
    own = [(call, size) for call, inode, size in calls if inode == os.stat(key).st_ino]
    assert own == [(F_NOCACHE, 0), (F_FULLFSYNC, 4), (F_NOCACHE, 4)]


@pytest.mark.parametrize("symbol", ["statfs", "statfs$INODE64"], ids=["arm", "intel"])
@pytest.mark.parametrize(("flags", "is_remote"), [(0x0480_1000, False), (0x18, True)])
def test_statfs_tells_a_network_filesystem(tmp_path, calls, monkeypatch, symbol, flags, is_remote):
    def statfs(path, buffer):
        Statfs.from_buffer(buffer).flags = flags
        return 0

    monkeypatch.setattr(disk, "libc", lambda: SimpleNamespace(**{symbol: statfs}))
    assert machine.is_on_network_filesystem(tmp_path) == is_remote


def test_the_machine_id_follows_the_hardware_and_not_the_host_name(calls, monkeypatch):
    def machine_id(uuid, host):
        def gethostuuid(buffer, timeout):
            buffer.raw = uuid * 16
            return 0

        monkeypatch.setattr(disk, "libc", lambda: SimpleNamespace(gethostuuid=gethostuuid))
        monkeypatch.setattr(machine, "host_name", lambda: host)
        return machine.machine_id()

    assert machine_id(b"a", "home") == machine_id(b"a", "office") != machine_id(b"b", "home")


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("caf\u00e9", r"caf\xc3\xa9"),
        ("caf\u00e9", "caf\u00e9"),
        ("a\nb", r"a\nb"),
        (r"a\nb", r"a\\nb"),
        (r"a\nb", r"a\nb"),
    ],
)
def test_names_from_lsof_are_decoded(tmp_path, calls, monkeypatch, name, printed):
    (folder := tmp_path / name).mkdir()
    (folder / "log").touch()
    (lsof := tmp_path / "lsof").write_text(
        f"#!{sys.executable}\nimport sys\nname = {f'{tmp_path}/{printed}'!r}\n"
        "print(f'p7\\nn{name}' if '-dcwd' in sys.argv else f'p7\\0\\naw\\0n{name}/log\\0')"
    )
    lsof.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert processes.writers_under(folder) == [(7, "log")]
    assert processes.working_directory(7) == str(folder)
