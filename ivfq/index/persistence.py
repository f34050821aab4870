"""The methods of `Index` that read and write files and pickles."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from ivfq.index.base import IndexBase
from ivfq.index.index_file import IndexFile, LoadOptions, create_conflict_error
from ivfq.index.writer import IndexWriter
from ivfq.io import Data
from ivfq.runtime.errors import InputError, check_bool
from ivfq.runtime.files import PathLike, lock_for_writing
from ivfq.runtime.pickling import State
from ivfq.runtime.urls import check_not_url
from ivfq.storage.archive import Access, ArchiveWriteSpec, write_archive
from ivfq.storage.header import read_checksum, resolve_index_path


class PersistenceMixin(IndexBase):
    """Locks are taken in this order: the file's writers' lock, then the writer's `change_lock`."""

    _file: IndexFile | None = None  # that the index was loaded from, or first written to
    _copy_checksums: dict[Path, int | None]  # of the other files that it was saved to
    _is_updating = False
    _transaction_thread: int | None = None

    def __init__(self, writer: Any = None, checksums: Any = None, **_: Any) -> None:
        """`writer` is an `IndexWriter`. The dict `checksums` may have one file, which holds its contents."""
        if not isinstance(writer, IndexWriter):
            raise TypeError(
                "Index has no public constructor. Call Index.create(dim=...) for an empty index, Index.build(data) "
                "to index vectors, or Index.load(path)."
            )
        super().__init__(writer)
        self._copy_checksums = {}
        for path, checksum in (checksums or {}).items():
            self._file = IndexFile(path, checksum)
            self._file.mark_saved(writer.get_state().snapshot)

    @classmethod
    def load(
        cls, path: PathLike, *, source: Data | Literal[False] | None = None, verify: bool = True, mmap: bool = True
    ) -> Self:
        """Check a saved index against its checksum, and open its last commit.

        Parameters
        ----------
        source : path or Source
            For `rerank="source"`: the data file, if it is neither at its old path nor near the index. False leaves
            the file unchecked until a row of it is needed.
        verify : bool
            False skips the checksum, and so trusts the file to be undamaged.
        mmap : bool
            Memory-map a large file, so that processes share it. False reads it into private memory.
        """
        check_not_url(path, "An index")
        access: Access = "protected" if check_bool("mmap", mmap) else "in_memory"
        return cls._from_file(Path(path).expanduser().resolve(), LoadOptions(source, bool(verify), access))

    @classmethod
    def _from_file(cls, path: Path, options: LoadOptions) -> Self:
        file = IndexFile(path, None, options)
        index = cls(file.load())
        index._file = file
        return index

    def save(self, path: PathLike) -> None:
        """Write the index to one file, atomically and durably.

        The index's own file is the one that it was loaded from, or first written to. Saving there appends only the
        changes, and fails if another writer has committed since; `updating` waits instead. Within `updating` or
        `transaction`, the commit is left to that block. Any other `path` gets a complete, compact copy.
        """
        target = resolve_index_path(path)
        with lock_for_writing(target), self._writer.change_lock:
            file = self._file or IndexFile(target, None)
            if file.path == target:
                if not self._is_in_transaction:
                    file.commit(self._writer)
                self._file = file
                return
            checksum = read_checksum(target)
            if checksum is not None and self._copy_checksums.get(target, checksum) != checksum:
                raise create_conflict_error(target)
            self._copy_checksums[target] = write_archive(target, self._writer.to_write_spec())

    def refresh(self, *, discard: bool = False) -> bool:
        """Move to the last commit of the index's own file. Until then, the index keeps its snapshot.

        It reads only the new commits, unless the file was compacted or rebuilt. Searches continue meanwhile.

        Parameters
        ----------
        discard : bool
            Drop unsaved changes. By default they are kept, and a newer commit is then an `IndexFileError`.

        Returns
        -------
        is_changed : bool
            False if there was no newer commit, and nothing to discard.
        """
        file = self._get_own_file()
        with self._writer.change_lock:
            must_discard = check_bool("discard", discard) and file.has_unsaved_changes(self._writer)
            return file.refresh(self._writer, must_discard)

    def _get_own_file(self) -> IndexFile:
        if self._file is None:
            raise InputError("This index has no file. Save it first, or open one with Index.load.")
        return self._file

    @classmethod
    @contextmanager
    def updating(cls, path: PathLike) -> Iterator[Self]:
        """Load an index, and commit its changes if the block raises nothing. Other writers wait until then.

        Adding and removing read only the parts of the file that they need. The first search verifies the rest.
        """
        target = resolve_index_path(path)
        with lock_for_writing(target, keep_file=target.exists()):
            index = cls._from_file(target, LoadOptions(verify="deferred"))
            index._is_updating = True
            try:
                yield index
            finally:
                index._is_updating = False
            with index._writer.change_lock:
                index._get_own_file().commit(index._writer, reloads_each_time=True)

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Like `updating`, for an index that stays loaded: its cost is only that of the changes.

        It waits for other writers, refreshes, and saves any unsaved changes. Then it commits the changes of the block,
        or undoes them if the block or the commit raises.
        """
        file = self._get_own_file()
        if self._is_in_transaction:
            raise InputError("The index is already in a transaction or an Index.updating block. They do not nest.")
        with lock_for_writing(file.path), self._writer.change_lock:
            self.refresh()
            file.commit(self._writer)
            self._transaction_thread = threading.get_ident()
            try:
                yield self
                file.commit(self._writer)
            except BaseException:
                self.refresh(discard=True)
                raise
            finally:
                self._transaction_thread = None

    @property
    def _is_in_transaction(self) -> bool:
        return self._is_updating or self._transaction_thread == threading.get_ident()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Run a block on the last commit of the index's own file, if it has one, and commit the result.

        Other writers wait meanwhile. Within `updating` or `transaction`, the commit is left to that block.
        """
        if self._file is None or self._is_in_transaction or not self._file.path.exists():
            yield
            return
        with lock_for_writing(self._file.path), self._writer.change_lock:
            self.refresh()
            yield
            self._file.commit(self._writer)

    def _export_state(self) -> State:
        """The first of the checksums is that of the index's own file."""
        with self._writer.change_lock:
            archive = self._writer.to_write_spec().to_archive()
            own_checksum = {self._file.path: self._file.checksum} if self._file else {}
            is_saved = self._file is not None and not self._file.has_unsaved_changes(self._writer)
        checksums = {str(path): checksum for path, checksum in (own_checksum | self._copy_checksums).items()}
        return {"metadata": archive.metadata, "arrays": archive.arrays, "checksums": checksums, "is_saved": is_saved}

    def _import_state(self, state: State) -> None:
        if "arrays" in state:  # a version 1 pickle brings its arrays and its checksums in two steps
            aligned = ArchiveWriteSpec.from_arrays(state["metadata"], state["arrays"]).to_archive()
            self._writer = IndexWriter.from_archive(aligned)
        self._copy_checksums = {Path(path): checksum for path, checksum in state.get("checksums", {}).items()}
        if self._copy_checksums:
            path = next(iter(self._copy_checksums))
            self._file = IndexFile(path, self._copy_checksums.pop(path))
            if state.get("is_saved"):
                self._file.mark_copied(self._writer.get_state().snapshot)
