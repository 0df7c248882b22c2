"""The options that `fusetrace.jit` adds to those of `jax.jit`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from fusetrace.ir.nodes import Matmul
from fusetrace.ir.target import Target, resolve_target
from fusetrace.passes.in_place import overwrite_dead_arrays
from fusetrace.passes.manager import Pass
from fusetrace.passes.segment.segmenter import segment
from fusetrace.pipeline import Pipeline
from fusetrace.tuning.autotuner import Autotuner
from fusetrace.tuning.products import TunedSegmenter
from fusetrace.tuning.store import default_path

Backend = Literal["auto", "cuda", "emulator"]
Fallback = Literal["allow", "error"]


@dataclass(frozen=True)
class Options:
    backend: Backend = "auto"
    fallback: Fallback = "allow"
    target: Target | None = None
    """What to compile for in place of the device's own description."""
    pipeline: Pipeline | None = None
    """The user's own passes. Each stage is then verified, and a failure is always an error."""
    tuning_file: Path | None = None
    """Where autotuning keeps its winners. None turns it off."""
    matmul: Matmul = "auto"
    spares_host: bool = False
    """Where there is a GPU, a computation on the CPU is XLA's, and not the emulator's."""

    def __post_init__(self) -> None:
        for name, kind in (("backend", Backend), ("fallback", Fallback), ("matmul", Matmul)):
            choices = get_args(kind)
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {getattr(self, name)!r}")
        if self.pipeline is not None and not isinstance(self.pipeline, Pipeline):
            raise TypeError(f"pipeline must be a fusetrace.Pipeline, not {self.pipeline!r}")
        if self.pipeline is not None and "emit" not in self.pipeline.names:
            raise ValueError('a function needs a pipeline that reaches "emit"; use `Pipeline.run` to stop earlier')

    @property
    def passes(self) -> Pipeline:
        """All that run, the autotuner included."""
        pipeline = self.pipeline or Pipeline.default()
        if self.tuning_file is None or "autotune" in pipeline.names:
            return pipeline
        for step in pipeline:
            if step.run is segment:
                pipeline = pipeline.replace(Pass(step.name, TunedSegmenter(self.tuning_file, self.backend)))
        tuner = Pass("autotune", Autotuner(self.tuning_file, self.backend))
        following = (step.name for step in pipeline if step.run is overwrite_dead_arrays)
        return pipeline.insert(tuner, before=next(following, "index"))

    def __str__(self) -> str:
        return (
            f"{self.backend},{self.fallback}"
            + (f",{self.target.arch}" if self.target else "")
            + f",matmul={self.matmul}" * (self.matmul != "auto")
        )


def as_target(target: Target | str | None) -> Target | None:
    return None if target is None else resolve_target(target)


def as_tuning_file(autotune: bool | str | os.PathLike[str]) -> Path | None:
    if not isinstance(autotune, bool | str | os.PathLike):
        raise TypeError(f"autotune must be True, False or the path of a tuning file, not {autotune!r}")
    if autotune is False:
        return None
    path = Path(os.path.expanduser(default_path() if autotune is True else autotune)).absolute()
    if os.path.isdir(path):
        raise ValueError(f"the tuning file {path} is a folder; name a file, such as {path / 'tuning.json'}")
    return path
