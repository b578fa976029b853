"""Step 1: open each source, lazily, and settle its target."""

import hashlib

from nirflow.storage.errors import DataError, TargetError, UnknownFormatError
from nirflow.storage.formats import base
from nirflow.tasks.conversion import Batch, Conversion, Run, pending
from nirflow.tasks.discover import Found, contains, target_name


def ingest(batch: Batch, run: Run) -> None:
    def read(conversion: Conversion) -> Conversion:
        with conversion.attempt():
            if conversion.found:
                _open(conversion, conversion.found, run)
        return conversion

    def aim(conversion: Conversion) -> None:
        if conversion.result.outcome is None:
            with conversion.attempt():
                _aim(conversion, run)

    run.engine.each(read, pending(batch), aim, cost=0)


def _open(conversion: Conversion, found: Found, run: Run) -> None:
    if found.is_hidden:
        return conversion.skip("hidden")
    try:
        source, format = base.find(found.location, found.stat)
    except UnknownFormatError as error:
        if not found.may_be_other:
            raise
        return conversion.skip(error.cause)
    if run.format is None and found.searched and not format.is_store:
        return conversion.skip("not a store")
    conversion.source, conversion.document = source, base.read(source, format)
    if format.is_store:
        store = format.store(source)
        conversion.identity = hashlib.sha256(store.root).hexdigest()
        if source.stat.is_folder:
            conversion.result.source_bytes = store.record.nbytes
            run.progress.expect(0, store.record.nbytes)
    elif source.stat.version:
        conversion.identity = f"{found.location.identity} {source.stat.size} {source.stat.version}"
    return None


def _aim(conversion: Conversion, run: Run) -> None:
    document, found = conversion.document, conversion.found
    if run.format is None and document.origin is None:
        raise DataError("this store was not made from a file, so it has no format to go back to; name one with --to")
    conversion.format = run.format or base.named(document.origin or "")
    conversion.target = run.target
    if run.ledger and found:
        original = document.provenance.get("source") if run.format is None else None
        conversion.target /= target_name(found.name, conversion.format, original)
    conversion.result.target, conversion.result.kind = str(conversion.target), document.kind
    base.check_holds(conversion.format, document.kind)
    if found is None:
        return None
    source, target = found.location.address, conversion.target.address
    if found.searched and source == target:
        return conversion.skip("already a result in this folder")
    if contains(source, target) or contains(target, source):
        raise TargetError(
            "the target is the source, or one holds the other; sources are never changed", conversion.target
        )
    if (rival := run.targets.setdefault(target, conversion.result.source)) != conversion.result.source:
        raise TargetError(f"this is already the target of {rival}", conversion.target)
