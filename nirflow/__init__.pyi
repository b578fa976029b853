from . import testing as testing
from .api import (
    compare as compare,
    convert as convert,
    diff as diff,
    export as export,
    inspect as inspect,
    open as open,
    run as run,
    stage as stage,
    validate as validate,
    verify as verify,
    write as write,
)
from .dataset import Dataset as Dataset
from .live import Recorder as Recorder, record as record, recover as recover
from .storage.arrays.base import Array as Array
from .storage.errors import (
    Cancelled as Cancelled,
    DamageError as DamageError,
    DataError as DataError,
    NirflowError as NirflowError,
    StorageError as StorageError,
    TargetError as TargetError,
    UsageError as UsageError,
)
from .storage.formats.bittensor.tensor import BittensorTensor as BittensorTensor
from .storage.interop.nengo import from_nengo as from_nengo
from .storage.model.document import Document as Document
from .storage.model.findings import Finding as Finding
from .storage.model.observables import Events as Events, Grid as Grid, PaddedEvents as PaddedEvents
from .storage.model.stage_registry import register as register
from .tasks.run.progress import Progress as Progress
from .tasks.run.report import BatchError as BatchError, Report as Report, Result as Result
from .tasks.stages.base import ArrayStage as ArrayStage
from .tasks.stages.chain import Pipeline as Pipeline

__version__: str
