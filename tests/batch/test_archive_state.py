"""After a run, `read_results` describes the archive as it is."""

import hashlib
import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import skinray
from skinray import storage
from skinray.errors import InputError
from skinray.results import ResultsWriter, RunSummary, read_results, to_table
from tests.support.archives import encode_lesion, make_lesion_files, write_archive
from tests.support.results import read_stored_uris

# Bitmaps, so that all have one size. The last is damaged.
EQUAL_SIZE_FILES = [encode_lesion(seed, "BMP") for seed in range(3)]
EQUAL_SIZE_FILES.append(bytes(len(EQUAL_SIZE_FILES[0])))


def write_file(uri, data, mtime=1):
    storage.write_bytes(uri, data)
    if storage.is_local(uri):
        os.utime(uri, (mtime, mtime))


def swap_names(first, second):
    os.rename(first, f"{first}.swap")
    os.rename(second, first)
    os.rename(f"{first}.swap", second)


def read_current_hashes(results_uri):
    frame = read_results(results_uri, ["uri", "sha256"])
    assert frame["uri"].is_unique
    return dict(frame.values)


def hash_files(*archives):
    uris = [file.uri for archive in archives for file in storage.walk(archive)]
    return {uri: hashlib.sha256(storage.read_bytes(uri)).hexdigest() for uri in uris}


class Killed(BaseException):
    """Raised by every write after a simulated kill, so that no cleanup code can change RESULTS."""


@pytest.mark.slow
def test_read_results_equals_a_fresh_scoring_after_any_history(root, score, monkeypatch):
    monkeypatch.setattr("skinray.batch.recorder.COMMIT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("skinray.batch.listing.FILES_PER_CHUNK", 2)
    monkeypatch.setattr("skinray.results.writer.COMPACTION_INTERVAL_PARTS", 4)
    names = st.sampled_from(["a.bmp", "b.bmp", "left/a.bmp", "right/a.bmp"])
    location_ids = itertools.count()

    class ArchiveMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.archive = f"{root}/archive-{next(location_ids)}"
            self.results = f"{self.archive}-results"
            self.files = {}
            self.history = []
            write_file(f"{self.archive}/permanent.jpg", encode_lesion(9))

        def put_file(self, name, data, mtime):
            write_file(f"{self.archive}/{name}", data, mtime)
            self.files[name] = (data, mtime)
            self.history.append((name, data, mtime))

        def draw_file(self, data):
            return data.draw(st.sampled_from(sorted(self.files)))

        @initialize()
        def write_initial_files(self):
            for name, content in zip(["a.bmp", "left/a.bmp", "right/a.bmp"], EQUAL_SIZE_FILES, strict=False):
                self.put_file(name, content, 1)

        @rule(name=names, index=st.integers(0, 3), mtime=st.integers(1, 2))
        def write_or_overwrite(self, name, index, mtime):
            self.put_file(name, EQUAL_SIZE_FILES[index], mtime)

        @rule(data=st.data())
        def restore(self, data):
            self.put_file(*self.history[data.draw(st.integers(0, len(self.history) - 1))])

        @precondition(lambda self: self.files)
        @rule(data=st.data(), target_name=names)
        def rename_or_swap(self, data, target_name):
            name = self.draw_file(data)
            source, target = f"{self.archive}/{name}", f"{self.archive}/{target_name}"
            if name == target_name:
                return
            moved_file = self.files.pop(name)
            if target_name in self.files:
                self.files[name] = self.files[target_name]
            self.files[target_name] = moved_file
            if storage.is_local(root):
                (swap_names if name in self.files else os.rename)(source, target)
            else:
                storage.remove(source)
                for changed_name in {name, target_name} & self.files.keys():
                    self.put_file(changed_name, *self.files[changed_name])

        @precondition(lambda self: self.files)
        @rule(data=st.data())
        def delete(self, data):
            name = self.draw_file(data)
            storage.remove(f"{self.archive}/{name}")
            del self.files[name]

        @rule(write_count=st.integers(0, 8))
        def run_until_killed(self, write_count):
            writes = itertools.count()

            def kill_before(function):
                def write_or_die(*arguments):
                    if next(writes) >= write_count:
                        raise Killed
                    return function(*arguments)

                return write_or_die

            with pytest.MonkeyPatch.context() as patch, suppress(Killed):
                for name in ("create_file", "write_bytes", "write_json", "remove"):
                    patch.setattr(storage, name, kill_before(getattr(storage, name)))
                score(self.archive, self.results, max_error_share=1)

        @rule()
        def run_to_completion(self):
            fresh_results = f"{root}/fresh-{next(location_ids)}"
            frames = []
            for results_uri in (self.results, fresh_results):
                assert score(self.archive, results_uri, max_error_share=1).failure is None
                frame = skinray.read_results(results_uri).set_index("uri").sort_index()
                frames.append(frame[["sha256", "status", "error", "diagnosis", "confidence"]])
            pd.testing.assert_frame_equal(*frames, atol=0.01)
            assert frames[0]["sha256"].to_dict() == hash_files(self.archive)

        def teardown(self):
            self.run_to_completion()

    example_count = 20 if storage.is_local(root) else 2
    run_state_machine_as_test(
        ArchiveMachine,
        settings=settings(max_examples=example_count, stateful_step_count=25, suppress_health_check=list(HealthCheck)),
    )


@pytest.mark.parametrize("replacement", [encode_lesion(1), b"damaged"], ids=["overwritten", "damaged"])
def test_a_restored_file_gets_its_row_back_without_rescoring(root, score, replacement):
    uri = f"{root}/archive/lesion.jpg"
    summaries = []
    for data, mtime in [(encode_lesion(0), 1), (replacement, 2), (encode_lesion(0), 1)]:
        write_file(uri, data, mtime)
        summaries.append(score(f"{root}/archive", f"{root}/out", max_error_share=1))
        assert read_current_hashes(f"{root}/out") == hash_files(uri)
    assert [summary.new for summary in summaries] == [1, 1, 0]
    assert read_stored_uris(f"{root}/out") == [uri, uri]


@pytest.mark.parametrize("swapped_names", [("left/a.bmp", "right/a.bmp"), ("left", "right")])
def test_files_of_equal_size_and_time_that_swap_names_are_noticed(tmp_path, score, swapped_names):
    archive, out = tmp_path / "archive", tmp_path / "out"
    write_file(archive / "left/a.bmp", EQUAL_SIZE_FILES[0])
    write_file(archive / "right/a.bmp", EQUAL_SIZE_FILES[1])
    score(archive, out)
    for expected_new_count in (2, 0, 0):
        swap_names(*(archive / name for name in swapped_names))
        assert score(archive, out).new == expected_new_count
        assert read_current_hashes(out) == hash_files(archive)
    assert not pd.read_parquet(out).duplicated(["uri", "version"]).any()


def test_a_new_inode_or_ctime_adds_no_row_and_is_hashed_once(tmp_path, score, monkeypatch):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(6)), tmp_path / "out"
    score(archive, out)
    shutil.copytree(shutil.move(archive, tmp_path / "original"), archive)
    os.chmod(f"{archive}/0.jpg", 0o600)
    assert score(archive, out).skipped == 6
    assert len(read_stored_uris(out)) == 6
    monkeypatch.setattr("skinray.images.read_image_file", lambda file: pytest.fail(f"{file.uri} was read"))
    assert score(archive, out).skipped == 6


def test_links_renames_and_moves_leave_one_current_row_per_file(tmp_path, score):
    archive, out = Path(write_archive(tmp_path / "archive/2026", make_lesion_files(6))).parent, tmp_path / "out"
    score(archive, out)
    (tmp_path / "link").symlink_to(archive)
    (archive / "latest").symlink_to("2026")
    assert score(tmp_path / "link", out).new == 0
    (archive / "latest").unlink()

    (archive / "2026").rename(archive / "renamed")
    assert score(archive, out).removed == 6
    assert read_current_hashes(out) == hash_files(archive)

    moved_archive = shutil.move(archive, tmp_path / "remounted")
    archive.mkdir()
    os.remove(f"{moved_archive}/renamed/0.jpg")
    assert score(moved_archive, out).removed == 6
    assert read_current_hashes(out) == hash_files(moved_archive)


def test_a_removed_file_leaves_the_rows_of_every_model(tmp_path, score, mica_model):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(2)), tmp_path / "out"
    score(archive, out, model=mica_model)
    os.remove(f"{archive}/0.jpg")
    assert score(archive, out).removed == 1
    assert read_results(out)["uri"].tolist() == [f"{archive}/1.jpg"] * 2


def test_scoring_part_of_an_archive_or_another_one_removes_nothing(root, score):
    files = {name: encode_lesion(seed) for seed, name in enumerate(["a.jpg", "site/b.jpg", "site-2/c.jpg"])}
    archive, out = write_archive(f"{root}/archive", files), f"{root}/out"
    other_archive = write_archive(f"{root}/archive-2", files)
    for uri in (archive, f"{archive}/site", f"{archive}/a.jpg", other_archive, archive):
        assert score(uri, out).removed == 0
    assert read_current_hashes(out) == hash_files(archive, other_archive)


def test_an_unmounted_archive_fails_and_removes_nothing(tmp_path, score):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(3)), tmp_path / "out"
    score(archive, out)
    expected = hash_files(archive)
    shutil.rmtree(archive)
    write_archive(archive, {"NOT_MOUNTED": b"see the wiki"})
    for _ in range(2):
        assert "check that it is mounted" in score(archive, out).failure
    os.remove(f"{archive}/NOT_MOUNTED")
    other_archive = write_archive(tmp_path / "other", {"0.jpg": encode_lesion(7)})
    score(other_archive, out)
    assert read_current_hashes(out) == expected | hash_files(other_archive)


def test_an_unmounted_subdirectory_fails_and_removes_nothing(tmp_path, score):
    # Repointing a link uncovers an old, empty directory, as unmounting does.
    (tmp_path / "mount point").mkdir()
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(1)), tmp_path / "out"
    site = Path(archive, "site")
    site.symlink_to(write_archive(tmp_path / "volume", {"2026/a.jpg": encode_lesion(1)}))
    score(archive, out)
    site.unlink()
    site.symlink_to(tmp_path / "mount point")
    assert f"{site} held scored images" in score(archive, out).failure
    assert len(read_results(out)) == 2

    (tmp_path / "mount point").rmdir()
    assert score(archive, out).inaccessible == 1
    assert len(read_results(out)) == 2
    site.unlink()
    assert score(archive, out).removed == 1


def test_a_listing_that_fails_midway_removes_nothing(tmp_path, score, monkeypatch):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(3)), tmp_path / "out"
    score(archive, out)
    walk = storage.walk

    def walk_partially(uri, **options):
        yield next(walk(uri, **options))
        raise InputError("the credentials have expired")

    monkeypatch.setattr(storage, "walk", walk_partially)
    with pytest.raises(InputError, match="expired"):
        score(archive, out)
    assert len(read_results(out)) == 3


@pytest.mark.parametrize("old_name", ["archive", "link"])
@pytest.mark.parametrize("new_name", ["archive", "link"])
def test_a_run_on_version_1_results_rescores_nothing(tmp_path, score, causalproto_model, old_name, new_name):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(3)), tmp_path / "out"
    (tmp_path / "link").symlink_to(archive)
    # Version 1 stored rows and a summary, under the path as given, and no state.
    old_uris = sorted(file.uri for file in storage.walk(tmp_path / old_name))
    results = skinray.load(causalproto_model).predict(old_uris)
    model_id = results[0].model_id
    ResultsWriter(out, model_id).commit(to_table(results))
    old_archive = str(tmp_path / old_name)
    RunSummary(archive=old_archive, results=str(out), model="", model_id=model_id, synthetic_model=True).save()

    for _ in range(2):
        summary = score(tmp_path / new_name, out)
        assert (summary.new, summary.skipped, summary.removed) == (0, 3, 0)
    assert read_stored_uris(out) == old_uris

    os.remove(f"{archive}/0.jpg")
    write_archive(archive, {"1.jpg": encode_lesion(7)})
    assert score(tmp_path / new_name, out).new == 1
    assert sorted(read_current_hashes(out).values()) == sorted(hash_files(archive).values())


@pytest.mark.parametrize("part_name", ["part-000000000001-000000000001.parquet", "_state"])
def test_a_run_restores_what_a_lost_part_held(tmp_path, score, part_name):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(3)), tmp_path / "out"
    score(archive, out)
    os.remove(f"{archive}/0.jpg")
    score(archive, out)
    storage.remove(out / part_name)
    with pytest.raises(InputError, match=f"{part_name}.* is missing"):
        read_results(out)
    assert part_name in str(score(archive, out))
    assert read_current_hashes(out) == hash_files(archive)
