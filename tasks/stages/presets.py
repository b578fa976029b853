"""This module offers OpenFL's three compression pipelines, each as one stage."""

from dataclasses import dataclass
from typing import Any

from nirflow.tasks.stages.base import ArrayStage
from nirflow.tasks.stages.chain import Pipeline
from nirflow.tasks.stages.kmeans import KMeans
from nirflow.tasks.stages.lossless import Gzip
from nirflow.tasks.stages.sparsity import Ternary, TopK


@dataclass(frozen=True, kw_only=True)
class _Preset(ArrayStage):
    lossy = True

    def __post_init__(self) -> None:
        self.parts(before_loss=False)  # which checks the options

    def forward(self, data: Any) -> tuple[Any, Any]:
        return Pipeline(self).forward(data)

    def backward(self, data: Any, metadata: Any) -> Any:
        return Pipeline(self).backward(data, metadata)


@dataclass(frozen=True, kw_only=True)
class Kc(_Preset):
    """Runs kmeans, then gzip."""

    name = "kc"
    levels: int = 6

    def parts(self, before_loss: bool) -> list[ArrayStage]:
        return [KMeans(levels=self.levels), Gzip()]


@dataclass(frozen=True, kw_only=True)
class Skc(_Preset):
    """Runs top-k, then kmeans with zeros kept exact, then gzip."""

    name = "skc"
    fraction: float = 0.1
    levels: int = 6

    def parts(self, before_loss: bool) -> list[ArrayStage]:
        return [TopK(fraction=self.fraction), KMeans(levels=self.levels, zero=True), Gzip()]


@dataclass(frozen=True, kw_only=True)
class Stc(_Preset):
    """Runs top-k, then ternary, then gzip."""

    name = "stc"
    fraction: float = 0.1

    def parts(self, before_loss: bool) -> list[ArrayStage]:
        return [TopK(fraction=self.fraction), Ternary(), Gzip()]
