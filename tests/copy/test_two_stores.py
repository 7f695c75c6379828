"""A copy between servers, on a cluster, and over a bad network."""

import random

import pytest

import runsync
from syncer.stores import store as stores
from tests.support import cli, servers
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
from tests.support.faults import intercept
from tests.support.runs import packs, small_run


def test_named_stores_join_two_servers(run, s3_server, tmp_path, monkeypatch):
    url = s3_server.new_url()
    (tmp_path / "old").write_text(OLD.password)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("RUNSYNC_CONFIG", str(config := tmp_path / "config.toml"))
    start = servers.minio if s3_server.name == "MinIO" else servers.moto
    with start(tmp_path / "second") as second:
        config.write_text(
            "".join(
                f'[stores.{name}]\nurl = "{url}"\nendpoint_url = "{server.endpoint}"\n'
                f'password_file = "{file}"\nencrypt = true\n'
                for name, server, file in [
                    ("team", s3_server, tmp_path / "old"),
                    ("offsite", second, new_password(tmp_path)),
                ]
            )
        )
        versions = push_versions(run, "team:scan1", 2)
        (copied,) = cli.runsync_json("copy", "team:", "offsite:")["runs"]
        assert (copied["name"], copied["result"]["new_key"]) == ("scan1", True)
        there = runsync.StoreOptions(endpoint_url=second.endpoint, password=NEW.password)
        assert_holds(f"{url}/scan1", versions, there)

        bucket, _, prefix = f"{url}/scan1/packs/".removeprefix("s3://").partition("/")
        client = s3_server.client()
        for pack in client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
            client.delete_object(Bucket=bucket, Key=pack["Key"])
        assert only(runsync.scrub("team:", repair_from="offsite:")).exit_code == 0

        flags = ["--endpoint-url", s3_server.endpoint, "--password-file", tmp_path / "old"]
        flags += ["--dest-endpoint-url", second.endpoint]
        assert "copied" in cli.runsync("copy", f"{url}/scan1", f"{url}/same-key", *flags).stdout
        there = runsync.StoreOptions(endpoint_url=second.endpoint, password=OLD.password)
        assert_holds(f"{url}/same-key", versions, there)


def test_s3_options_go_to_the_side_that_is_on_s3(pushed, store, dest, s3_server):
    url, options = s3_server.new_url(), runsync.StoreOptions(endpoint_url=s3_server.endpoint)
    runsync.copy(store, url, store=options)
    runsync.copy(url, dest, store=options)
    assert listed(dest) == listed(store)


def test_a_flag_for_the_second_store_changes_only_its_own_setting(
    pushed, store, dest, s3_server, tmp_path, monkeypatch
):
    url, new, old = s3_server.new_url(), new_password(tmp_path), tmp_path / "old"
    old.write_text(OLD.password)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    runsync.copy(store, url, new_password_file=old)
    runsync.copy(store, dest, new_password_file=new)
    first = ["--endpoint-url", s3_server.endpoint, "--password-file", old]
    cli.runsync("scrub", url, *first, "--repair-from", dest, "--repair-password-file", new)

    monkeypatch.setenv("RUNSYNC_CONFIG", str(config := tmp_path / "config.toml"))
    config.write_text(f'[stores.offsite]\nurl = "{url}-2"\npassword_file = "{new}"')
    cli.runsync("copy", url, "offsite:", *first, "--dest-endpoint-url", s3_server.endpoint)
    assert listed(f"{url}-2", NEW) == listed(store)


def test_a_cluster_copies_under_a_new_key(tmp_path, store, dest):
    from distributed import LocalCluster

    for name in "ab":
        runsync.push(small_run(tmp_path / name), store / name)
    with LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        options = {"scheduler": cluster.scheduler_address}
        result = runsync.copy(store, dest, new_password_file=new_password(tmp_path), **options)
    assert [run.result.copied for run in result.runs] == [[1], [1]]
    assert listed(dest / "b", NEW) == listed(store / "b")


@pytest.mark.parametrize("rekeyed", [False, True])
def test_nothing_counts_that_was_not_read_back(run, store, dest, monkeypatch, rekeyed):
    def garble_the_second_pack(method, arguments, proceed):
        if method == "replace" and len(arguments[1]) > 1_400_000:
            return proceed(arguments[0], arguments[1][:9000] + b"?!" + arguments[1][9002:])
        return proceed()

    options = {"new_password_file": new_password(run.parent)} if rekeyed else {}
    versions = push_versions(run, store, 1, 3_000_000)
    with monkeypatch.context() as patch:
        intercept(patch, garble_the_second_pack)
        with pytest.raises(runsync.NotResumableError, match="does not return the bytes"):
            runsync.copy(store, dest, **options)
    assert not (dest / "log").exists()
    assert 1_400_000 < only(runsync.copy(store, dest, **options)).bytes_sent < 2_200_000
    assert_holds(dest, versions, NEW if rekeyed else None)
    assert not (dest / "packs/key").exists()


def test_every_byte_counts_against_the_rate(run, store, dest, monkeypatch):
    (run / "big").write_bytes(random.randbytes(300_000))
    runsync.push(run, store)
    up, down = stores._rate_limits(rate := 123_456_789)
    taken = {up: 0, down: 0}
    monkeypatch.setattr(
        stores.RateLimit, "take", lambda way, n: taken.update({way: taken[way] + n})
    )
    runsync.copy(store, dest, store=runsync.StoreOptions(limit_rate=rate))
    size = sum(pack.stat().st_size for pack in packs(store))
    assert (taken[up], taken[down] // size) == (size, 2)


def test_records_of_pruned_snapshots_cost_nothing(run, store, dest, monkeypatch):
    from runsync._api.arguments import open_remote
    from syncer.repository.repository import open_repository

    def idle_records(count):
        repository = open_repository(open_remote(store, None))
        for _ in range(count):
            repository = repository.append(repository.head.next_record("prune"))

    versions = {}
    for _ in range(2):
        for _ in range(2):
            versions |= push_versions(run, store, 1)
            idle_records(60)
        with monkeypatch.context() as patch:
            calls = calls_made(patch)
            runsync.copy(store, dest)
        assert len([key for _, key in calls if "/log/" in key]) < 20
    assert_holds(dest, versions)
