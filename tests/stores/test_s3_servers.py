"""The store contract and racing pushes on other S3 servers than the suite's usual one."""

import pytest

import runsync
from tests.scenarios.test_conflicts import assert_exactly_one_wins, race
from tests.stores.test_store_contract import (
    Contract,
    CreateOnlyContract,
    assert_racers_lose_nothing,
    open_store,
)
from tests.support import servers
from tests.support.runs import add_history, tree

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="class")
def server(request, tmp_path_factory):
    with request.cls.start(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    if server.ca_bundle:
        monkeypatch.setenv("AWS_CA_BUNDLE", server.ca_bundle)
    return server.new_url()


@pytest.fixture
def store(url):
    return open_store(f"{url}/odd name #1?%2F")


def two_snapshots_that_share_nothing(run, url):
    runsync.push(run, url)
    add_history(run)
    (run / "notes/plan.md").write_text("2. act\n")
    (run / "events.jsonl").write_text('{"event": "start"}\n{"event": "stop"}\n')
    runsync.push(run)


def prune(url):
    return runsync.prune(url, keep_last=1, grace=0).runs[0].result


class HonoursCreateOnlyWrites(CreateOnlyContract):
    def test_of_racing_pushes_exactly_one_wins(self, url, tmp_path):
        assert_exactly_one_wins(url, tmp_path)

    def test_prune_deletes_at_once(self, url, run):
        two_snapshots_that_share_nothing(run, url)
        pruned = prune(url)
        assert (pruned.packs_deleted, pruned.packs_waiting) == (1, 0)
        assert (pruned.bytes_freed > 0, pruned.bytes_in_old_versions) == (True, 0)
        assert runsync.verify(url).resumable


@pytest.mark.xdist_group("minio-tls")
class TestMinioOverTls(HonoursCreateOnlyWrites):
    start = staticmethod(servers.minio_over_tls)

    def test_a_certificate_from_another_ca_is_refused(self, url, tmp_path, monkeypatch):
        monkeypatch.setenv("AWS_CA_BUNDLE", servers.private_ca(tmp_path / "other"))
        with pytest.raises(runsync.UnavailableError, match="not trusted") as refused:
            runsync.log(url)
        assert "AWS_CA_BUNDLE" in refused.value.remedy

    @pytest.mark.parametrize("content", [None, "no certificate"])
    def test_an_unusable_bundle_is_named(self, url, tmp_path, monkeypatch, content):
        if content:
            (tmp_path / "ca.pem").write_text(content)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        with pytest.raises(runsync.UsageError, match=r"ca\.pem"):
            runsync.log(url)

    def test_a_profile_may_name_the_ca(self, url, server, run, scratch_home, monkeypatch):
        monkeypatch.delenv("AWS_CA_BUNDLE")
        (scratch_home / ".aws").mkdir()
        (scratch_home / ".aws/config").write_text(f"[default]\nca_bundle = {server.ca_bundle}\n")
        assert runsync.push(run, url).resumable


@pytest.mark.xdist_group("seaweedfs")
class TestSeaweedfs(HonoursCreateOnlyWrites):
    start = staticmethod(servers.seaweedfs)

    def test_a_missing_bucket_is_not_an_absent_run(self, url, run):
        with pytest.raises(runsync.UnavailableError, match="NoSuchBucket"):
            runsync.log("s3://absent/run")
        with pytest.raises(runsync.UnavailableError, match="NoSuchBucket"):
            runsync.push(run, "s3://absent/run")


@pytest.mark.xdist_group("garage")
class TestGarage(Contract):
    start = staticmethod(servers.garage)

    def test_racers_make_a_fork_and_lose_nothing(self, url, tmp_path, monkeypatch):
        assert_racers_lose_nothing(url, tmp_path, monkeypatch)

    def test_whoever_is_told_that_it_won_a_free_race_can_be_pulled(self, url, tmp_path):
        outcomes = race(url, tmp_path, 4)
        winners = {racer: result for racer, result in outcomes.items() if result.exit_code == 0}
        assert len(winners) <= 1
        if not winners:
            with pytest.raises(runsync.ConflictError, match="forked"):
                runsync.pull(url, tmp_path / "after")
        for racer, result in winners.items():
            runsync.pull(url, tmp_path / "after", at=result.snapshot_id)
            assert tree(tmp_path / "after") == tree(racer)

    def test_prune_deletes_only_what_an_earlier_prune_condemned(self, url, run):
        two_snapshots_that_share_nothing(run, url)
        before = open_store(url).objects("packs")
        first = prune(url)
        assert (first.packs_deleted, first.packs_waiting) == (0, 1)
        assert open_store(url).objects("packs") == before
        second = prune(url)
        assert (second.packs_deleted, second.packs_waiting) == (1, 0)
        assert (second.bytes_freed > 0, second.bytes_in_old_versions) == (True, 0)
        assert runsync.verify(url).resumable
