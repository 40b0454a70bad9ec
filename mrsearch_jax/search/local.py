"""A folder as the place where an index is built, by whichever back end its stamp calls for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from mrsearch_jax.search.folder import NEXT_STAMP, Folder
from mrsearch_jax.search.store import Stamp, Writer


class LocalStore(Folder):
    @contextmanager
    def building(self) -> Iterator[None]:
        if self.given_vectors:
            from mrsearch_jax.search.given_vectors import read_vectors

            read_vectors(self.given_vectors)  # a mistyped spec should leave no folder behind
        with self.locked():
            if (self.root / NEXT_STAMP).exists() and self.data.exists():
                from mrsearch_jax.search.embedded import recover_stamp

                recover_stamp(self)
            yield

    def writer(self, stamp: Stamp) -> AbstractContextManager[Writer]:
        if not stamp.count:
            self.delete()
            self.data.mkdir()
        if stamp.encoder:
            from mrsearch_jax.search.dense import dense_writer

            return dense_writer(self, stamp)
        from mrsearch_jax.search.embedded import embedded_writer

        return embedded_writer(self, stamp)
