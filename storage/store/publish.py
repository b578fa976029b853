"""Writes a sealed store's metadata. Any number of runs may do this at once, because the bytes are the same."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress

from nirflow.storage.errors import DataError
from nirflow.storage.files.location import Location
from nirflow.storage.store.claim import Claim, Log, Superseded, seal_in
from nirflow.storage.store.keys import METADATA, NEW, WORK, beside, join
from nirflow.storage.store.manifest import Entry, Manifest
from nirflow.storage.store.write_shards import put


def publish(folder: Location, record: Manifest, claim: Claim) -> Generator[Sequence[str], None, None]:
    """Arrays, then groups, then the root. Yields the paths that must be flushed before it goes on."""
    arrays, groups = record.metadata
    for documents in (arrays, groups):
        folder.volume.each(lambda item: put(folder, item[0], [item[1]], claim), documents.items())
    yield [f"{claim.log.folder.path}/{key}" for key in (*arrays, *groups)]
    root = folder / METADATA
    created = folder.volume.create(root.path, [record.root], scratch=(folder / WORK).path)
    if not created and root.read_if_there() != record.root:
        raise Superseded
    yield [(claim.log.folder / METADATA).path]


def publish_now(folder: Location, record: Manifest, claim: Claim) -> None:
    for paths in publish(folder, record, claim):
        folder.volume.flush(paths)


def mend(target: Location, entries: Iterable[Entry], groups: Iterable[str]) -> None:
    """After losing a claim on an object store, undo the requests that were already on their way.

    Their conditions leave two effects: an object under a key that the winner does not use, and the loss of
    metadata that the winner wrote with the very bytes that we meant to withdraw.
    """
    root = (target / METADATA).read_if_there() if target.volume.remote else None
    if root is None or seal_in(Log(beside(target, NEW)).tickets()):
        return
    ours = {join(path, METADATA) for path in groups}
    for entry in entries:
        ours |= {join(entry.path, METADATA), *map(entry.key, range(len(entry.tiling)))}
    with suppress(DataError):
        record, found = Manifest.parse(root), target.volume.files(target.path)
        metadata = record.metadata[0] | record.metadata[1]
        if (target / METADATA).read_if_there() == root:
            for key in ours & found.keys() - metadata.keys() - record.objects().keys():
                target.volume.delete((target / key).path, found[key])
            for key in metadata.keys() - found.keys():
                target.volume.create((target / key).path, [metadata[key]])
