"""Commits to an index's own file: what they write, and what readers see."""

import errno
import os
import pickle
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from committed_index import ROW_COUNT, X, add_rows, assert_same_index, get_contents
from oracle import normal, write_h5

from ivfq import Index, IndexFileError, InputError
from ivfq.index import index_file
from ivfq.index.building import build
from ivfq.storage import header, leases


def test_a_commit_appends_only_the_change(path):
    before = path.read_bytes()
    with Index.updating(path) as index:
        add_rows(index, ROW_COUNT, ROW_COUNT + 1)
        index.remove("row 7")
    after = path.read_bytes()
    assert after[header.USER_BLOCK_BYTES :].startswith(before[header.USER_BLOCK_BYTES :])
    assert len(after) - len(before) < 2000
    assert_same_index(Index.load(path), index)
    index.save(path)
    assert path.read_bytes() == after


def test_a_reader_keeps_its_snapshot_until_it_refreshes(path, map_small_files):
    reader, writer = Index.load(path), Index.load(path)
    assert not reader.refresh()
    for start, stop, is_compacted in ((3000, 3010, False), (3010, 4400, True), (4400, 4401, False)):
        contents, mapped_file = get_contents(reader), reader._writer.mapped_file
        add_rows(writer, start, stop)
        writer.remove(f"row {start - 5}")
        writer.save(path)
        assert get_contents(reader) == contents
        assert reader.refresh()
        assert (reader._writer.mapped_file is not mapped_file) == is_compacted
        assert_same_index(reader, writer)
        assert not reader.refresh()


def test_split_lists_are_replayed(path, monkeypatch):
    monkeypatch.setattr(index_file, "MAX_SIZE_RATIO", 100)
    reader, writer = Index.load(path), Index.load(path)
    inode, n_lists = path.stat().st_ino, writer.info()["n_lists"]
    for row in range(3000, 3640, 80):  # the eighth commit has a summary
        writer.add(X[row : row + 80] + 2, [f"row {row + i}" for i in range(80)], attributes={"row": row})
        writer.save(path)
        reader.refresh()
    assert path.stat().st_ino == inode and writer.info()["n_lists"] > n_lists
    for index in (reader, Index.load(path)):
        assert all(index.info()[key] == writer.info()[key] for key in ("n_lists", "outlier_rows"))
        np.testing.assert_equal(index.search(X[3000:3640:9] + 2), writer.search(X[3000:3640:9] + 2))


def test_a_load_replays_few_of_many_commits(path, monkeypatch, skip_syncs):
    monkeypatch.setattr(index_file, "MAX_SIZE_RATIO", 100)
    writer, reader = Index.load(path), Index.load(path)
    for number in range(1, 276):
        add_rows(writer, ROW_COUNT + number, ROW_COUNT + number + 1)
        if number % 7 == 0:
            writer.remove(f"row {ROW_COUNT + number - 3}")
        writer.save(path)
        if number in (5, 42, 250):  # each is in the middle of a summary
            writer, reader = reader, writer
            writer.refresh()
    applied_changes = []
    apply_change = index_file.apply_change
    monkeypatch.setattr(index_file, "apply_change", lambda *change: applied_changes.append(1) or apply_change(*change))
    assert_same_index(Index.load(path), writer)
    assert len(applied_changes) == 1 + 2 + 3  # 275 = 256 + 2 * 8 + 3
    reader.refresh()
    assert_same_index(reader, writer)


def test_the_file_stays_within_one_and_a_half_fresh_ones(path, tmp_path, skip_syncs):
    index = Index.load(path)
    for step in range(24):
        ids = index.ids[:100]
        if step < 12:
            index.add(index.reconstruct(ids), ids, replace=True)
        else:
            index.remove(index.ids[:220])
        index.save(path)
        index.save(tmp_path / "fresh.ivfq")
        assert path.stat().st_size <= 1.5 * (tmp_path / "fresh.ivfq").stat().st_size


def test_updating_compacts_once_its_replays_outweigh_a_rewrite(path, monkeypatch, skip_syncs):
    monkeypatch.setattr(index_file, "MIN_COSTLY_REPLAY_BYTES", 0)
    monkeypatch.setattr(index_file, "MAX_REPLAYED_RATIO", 0.01)
    index, inode = Index.load(path), path.stat().st_ino
    for row in range(10):
        index.remove(f"row {row}")
        index.save(path)
    assert path.stat().st_ino == inode
    with Index.updating(path) as index:
        index.remove("row 10")
    assert path.stat().st_ino != inode and len(Index.load(path)) == ROW_COUNT - 11


def test_updating_a_missing_index_leaves_no_file(tmp_path):
    with pytest.raises(InputError, match="No such file"), Index.updating(tmp_path / "missing.ivfq"):
        pass
    assert not list(tmp_path.iterdir())


def test_a_copy_has_no_removed_rows_and_is_not_the_own_file(path, tmp_path):
    index = Index.load(path)
    index.remove("row 5")
    index.save(tmp_path / "copy.ivfq")
    assert X[5].tobytes() not in (tmp_path / "copy.ivfq").read_bytes()
    index.save(path)
    with Index.updating(path) as other:
        other.remove("row 6")
    assert index.refresh() and "row 6" not in index


def test_unsaved_changes_and_other_commits_are_both_kept(path):
    index = Index.load(path)
    add_rows(index, 3000, 3001)
    assert not index.refresh()
    with Index.updating(path) as other:
        add_rows(other, 3001, 3002)
    with pytest.raises(IndexFileError, match="unsaved changes"):
        index.refresh()
    with pytest.raises(IndexFileError, match="has changed since"):
        index.save(path)
    assert ("row 3000" in index, "row 3001" in index) == (True, False)
    assert index.refresh(discard=True)
    assert_same_index(index, other)
    add_rows(index, 3000, 3001)
    index.save(path)
    assert len(Index.load(path)) == ROW_COUNT + 2


@pytest.mark.parametrize("is_loaded", [False, True])
def test_save_within_a_block_leaves_the_commit_to_it(path, is_loaded):
    block = Index.load(path).transaction() if is_loaded else Index.updating(path)
    with pytest.raises(KeyError), block as index:
        index.remove("row 5")
        index.save(path)
        raise KeyError
    assert "row 5" in Index.load(path)


def test_a_transaction_starts_from_the_last_commit_and_is_all_or_nothing(path):
    first, second = Index.load(path), Index.load(path)
    for row, index in enumerate((first, second, first)):
        with index.transaction():
            assert index.remove(index.ids[0]) == 1 and f"row {row}" not in index
    first.remove("row 3")  # not a part of the transaction, so not undone with it
    with pytest.raises(InputError, match="no id"), first.transaction():
        add_rows(first, 3000, 3001)
        first.remove("row 0")
    with pytest.raises(OSError, match="No space"), ExitStack() as stack, first.transaction():
        first.remove("row 4")
        stack.enter_context(patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert first.ids[[0, -1]].tolist() == ["row 4", "row 2999"]
    assert_same_index(Index.load(path), first)
    path.unlink()
    with pytest.raises(InputError, match="Cannot open"), first.transaction():
        first.remove("row 4")


def test_an_unpickled_index_refreshes_and_commits(path):
    with Index.updating(path) as index:
        index.remove("row 0")
    reader, writer = pickle.loads(pickle.dumps(index)), pickle.loads(pickle.dumps(index))
    assert not reader.refresh()
    writer.remove("row 1")
    writer.save(path)
    assert reader.refresh()
    assert reader.ids[:2].tolist() == ["row 2", "row 3"]


def test_refresh_names_what_it_cannot_follow(path):
    with pytest.raises(InputError, match="no file"):
        Index.build(X[:5]).refresh()
    index = Index.load(path)
    Index.build(X[:5, :8], path=path)
    with pytest.raises(IndexFileError, match="rebuilt with 8 columns"):
        index.refresh()
    assert len(index) == ROW_COUNT


def test_a_build_does_not_undo_a_commit(path, monkeypatch):
    train_quantizers = build.train_quantizers

    def commit_then_train(*arguments):
        with Index.updating(path) as index:
            index.remove("row 0")
        return train_quantizers(*arguments)

    monkeypatch.setattr(build, "train_quantizers", commit_then_train)
    with pytest.raises(IndexFileError, match="Another writer committed"):
        Index.build(X[:50], path=path)
    assert len(Index.load(path)) == ROW_COUNT - 1


def test_a_commit_appends_if_there_is_no_space_to_compact(path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=100_000))
    monkeypatch.setattr(index_file, "MAX_SIZE_RATIO", 0)
    with Index.updating(path) as index:
        index.remove("row 0")
    assert "could not be compacted" in caplog.text
    assert len(Index.load(path)) == ROW_COUNT - 1


def test_optimize_erases_removed_rows_and_keeps_other_commits(path):
    index = Index.load(path)
    with Index.updating(path) as other:
        other.remove("row 5")
    assert X[5].tobytes() in path.read_bytes()
    index.optimize()
    assert X[5].tobytes() not in path.read_bytes()
    assert Index.load(path).ids.tolist() == other.ids.tolist()


def test_the_add_command_stores_attributes(run):
    write_h5("new.h5", train=normal(2, 8), year=[2020, 2021])
    run("build x.h5 -o x.ivfq")
    run("add x.ivfq new.h5 --attributes year")
    assert Index.load("x.ivfq").get_attributes([0, 500, 501])["year"].tolist() == [None, 2020, 2021]


def test_a_hard_linked_backup_does_not_change(path):
    backup = path.with_name("backup.ivfq")
    backup.hardlink_to(path)
    with Index.updating(path) as index:
        index.remove("row 0")
    assert (len(Index.load(path)), len(Index.load(backup))) == (ROW_COUNT - 1, ROW_COUNT)


def test_the_new_location_of_a_source_file_is_saved(tmp_path):
    data = write_h5(tmp_path / "x.h5", train=X)
    Index.build(data, rerank="source", recall=None, path=tmp_path / "x.ivfq")
    Index.load(tmp_path / "x.ivfq", source=data.rename(tmp_path / "moved.h5")).save(tmp_path / "x.ivfq")
    assert Index.load(tmp_path / "x.ivfq").search(X[5], 1)[1] == 5


@pytest.mark.skipif(not leases.HAS_LEASES, reason="only Linux has file leases")
def test_a_commit_makes_no_reader_copy_the_file(path, map_small_files, monkeypatch):
    monkeypatch.setattr(leases, "RELEASE_TIMEOUT_SECONDS", 40)
    reader = Index.load(path)
    inode = path.stat().st_ino
    assert reader._writer.mapped_file.is_protected
    with Index.updating(path) as index:
        index.remove("row 0")
    assert path.stat().st_ino == inode
    assert not reader._writer.mapped_file._is_private
    assert reader.search(X[0], 1)[1].tolist() == ["row 0"]


@pytest.mark.skipif(not leases.HAS_LEASES, reason="only Linux has file leases")
def test_a_stopped_reader_does_not_block_a_commit(path, monkeypatch):
    monkeypatch.setattr(leases, "RELEASE_TIMEOUT_SECONDS", 0)
    with path.open("rb") as file, leases.acquire_lease(file.fileno(), os.getpid()), Index.updating(path) as index:
        index.remove("row 0")
    assert len(Index.load(path)) == ROW_COUNT - 1


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="only root can act as other users")
@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "umask"), [(0o770, 0o660, 0o077), (0o2770, 0o644, 0o022), (0o1777, 0o666, 0o022)]
)
def test_users_who_share_a_directory_share_an_index(original_path, directory_mode, file_mode, umask):
    group, users = 60_000, (60_001, 60_002)
    with tempfile.TemporaryDirectory() as directory:
        path = shutil.copyfile(original_path, Path(directory, "x.ivfq"))
        for shared_path, owner, mode in ((path.parent, 0, directory_mode), (path, users[0], file_mode)):
            os.chown(shared_path, owner, group)
            shared_path.chmod(mode)
        with Index.updating(shutil.copyfile(path, path.with_name("warm.ivfq"))) as index:  # loads the kernels, as root
            index.remove(index.ids[:900])  # enough to rewrite the file, but not to run maintenance
        old_umask, old_groups = os.umask(umask), os.getgroups()
        try:
            os.setgroups([group])
            for user, row_count in zip(users * 2, (1, 900, 1, 1), strict=True):
                os.seteuid(user)
                with Index.updating(path) as index:
                    index.remove(index.ids[:row_count])
                os.seteuid(0)
        finally:
            os.seteuid(0)
            os.setgroups(old_groups)
            os.umask(old_umask)
        assert len(Index.load(path)) == ROW_COUNT - 903
        assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (group, file_mode)
