"""Step 1: open each source, lazily, and settle its target."""

import hashlib
import posixpath
from collections.abc import Sequence

from nirflow.storage.errors import DataError, NirflowError, TargetError, UnknownFormatError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.formats.tables.base import TableFormat
from nirflow.storage.model.bare_arrays import with_bare_arrays
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import Base, with_bases
from nirflow.storage.model.hints import Hints
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.proof import turn_back
from nirflow.storage.store import audit
from nirflow.storage.views.apply_hints import described
from nirflow.tasks.run.discover import contains, discover, target_name
from nirflow.tasks.run.dispatch import share_files
from nirflow.tasks.run.proof import Original
from nirflow.tasks.run.work_item import Batch, Conversion, Run, pending

NO_STORE = "not a store"


def gather(sources: Sequence[Location | Document], target: Location | None) -> tuple[Batch, bool]:
    """A conversion for each document, and whether they were asked for as several."""
    conversions, many = [], len(sources) > 1
    for source in sources:
        if isinstance(source, Document):
            conversions.append(Conversion(None, str(target or f"the {source.kind}")))
            conversions[-1].document = source
            continue
        try:
            found = discover(source, leave_out=target)
        except NirflowError as error:
            conversions.append(Conversion(None, str(source)))
            conversions[-1].result.fail(error)
            continue
        conversions += [Conversion(item, str(item.location)) for item in found]
        many = many or not found or found[0].searched
    return conversions, many


def ingest(batch: Batch, run: Run) -> None:
    share_files(pending(batch), run, _open_all)
    for conversion in pending(batch):
        if conversion.result.source_bytes != conversion.expected:  # a listing does not tell a store's size
            run.progress.expect(0, conversion.result.source_bytes - conversion.expected)
            conversion.expected = conversion.result.source_bytes
        with conversion.attempt():
            _aim(conversion, run)


def _open_all(group: Batch, run: Run, _: Runner) -> None:
    for conversion in group:
        with conversion.attempt():
            open_source(conversion, run.settings.base, run.settings.hints, stores_only=run.format is None)
            if conversion.source:
                conversion.source.checked_later = True  # before the commit


def open_source(
    conversion: Conversion,
    against: Base | None,
    hints: Hints,
    stores_only: bool = False,
    frugal: bool = False,
    plain: bool = False,
) -> None:
    """Skips what a search found and is not meant."""
    if (found := conversion.found) is None:
        conversion.document = described(with_bare_arrays(conversion.document, hints), hints)
        return None
    if found.exclusion and (found.is_hidden or found.may_be_other):
        return conversion.skip(found.exclusion)
    if found.exclusion:
        raise DataError(f"this is named like a recording or a model, but is {found.exclusion}")
    if found.flaw:
        raise DataError(found.flaw)
    try:
        source, format = base.find(found.location, found.stat, hints, frugal, plain)
    except UnknownFormatError as error:
        if not found.may_be_other:
            raise
        return conversion.skip(error.cause)
    if stores_only and found.searched and not format.is_store:
        return conversion.skip(NO_STORE)
    bases = [against] if against else []
    conversion.source, conversion.document = source, with_bases(base.read(source, format), bases)
    conversion.original = Original(source, format, conversion.document, bases)
    if format.is_store:
        store = format.store(source)
        conversion.document.left_out += audit.additions(store)
        conversion.identity = hashlib.sha256(store.root).hexdigest()
        if source.stat.is_folder:
            conversion.result.source_bytes = store.record.nbytes
    elif source.stat.version:
        conversion.result.source_bytes = source.stat.size  # of a folder, it is known only now
        conversion.identity = f"{found.location.identity} {source.stat.size} {source.stat.version}"
    return None


def _aim(conversion: Conversion, run: Run) -> None:
    document, found = conversion.document, conversion.found
    if run.format is None and document.origin is None:
        raise DataError("this store was not made from a file, so it has no format to go back to; name one with --to")
    conversion.format = base.for_kind(run.format or base.named(document.origin or ""), document.kind)
    if run.format is None:
        _check_goes_back(document, conversion.format, run.target)
        conversion.document = turn_back.as_source(document, run.engine)
    conversion.target = run.target
    if run.is_folder and found:
        original = document.provenance.get("source") if run.format is None else None
        conversion.target /= target_name(found.name, conversion.format, original)
    conversion.result.target, conversion.result.kind = str(conversion.target), document.kind
    base.check_holds(conversion.format, document.kind)
    if any(against.address == conversion.target.address for against in run.settings.bases):
        raise TargetError("this is the base, without which the result could not be read", conversion.target)
    if found is None:
        return None
    source, target = found.location.address, conversion.target.address
    if found.searched and source == target:
        return conversion.skip("already a result in this folder")
    if contains(source, target) or contains(target, source):
        raise TargetError(
            "the target is the source, or one holds the other; sources are never changed", conversion.target
        )
    if (rival := run.targets.setdefault(conversion.target.path, conversion.result.source)) != conversion.result.source:
        if conversion.result.source.startswith(rival) and document.provenance.get("source") == posixpath.basename(
            rival
        ):
            return conversion.skip(f"made from {rival}, which is converted itself")
        raise TargetError(f"this is already the target of {rival}", conversion.target)


def _check_goes_back(document: Document, format: base.Format, target: Location) -> None:
    """Refuses `--to source` for a table, and for a target whose name asks for another format."""
    if isinstance(format, TableFormat):
        raise DataError(f"a table is not given back in its own layout; --to {document.origin} writes that of an export")
    named, is_as_before = base.by_suffix(target.name), target.name == document.provenance.get("source")
    if named and format.kinds and not (is_as_before or format.suffix.endswith(named.suffixes)):
        raise DataError(f"this name asks for the format {named.name}, but the source was {document.origin}")
