"""Cut a failing program down to a small one that fails in the same way."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace

from fusetrace.ir.target import Target
from fusetrace.testing.fuzzer.arrays import RandomArray
from fusetrace.testing.fuzzer.program import Program, Value


def minimise(program: Program, still_fails: Callable[[Program], bool]) -> Program:
    """A program that `still_fails`, and for which none of the simplifications does."""
    tried = {program}
    while True:
        for candidate in map(Program.without_dead_code, _simplifications(program)):
            if candidate not in tried:
                tried.add(candidate)
                if still_fails(candidate):
                    program = candidate
                    break
        else:
            return program


def _simplifications(program: Program) -> Iterator[Program]:
    """The boldest come first."""
    computed = [value for value in program.values if value.expression]
    yield replace(program, pipeline_seed=None)
    yield replace(program, gradient=False)
    yield replace(program, donating=False)
    for value in computed:
        yield replace(program, outputs=(value.name,))
    if len(program.outputs) > 1:
        for position in range(len(program.outputs)):
            yield replace(program, outputs=program.outputs[:position] + program.outputs[position + 1 :])
    for value in reversed(computed):
        if (value.name,) != program.outputs:
            yield _with_argument(program, value, RandomArray(value.shape, value.dtype))
            yield _with_argument(program, value, RandomArray(value.shape, value.dtype, "integers"))
    yield replace(program, target=None)
    for value in program.values:
        if array := value.array:
            yield _with_argument(program, value, replace(array, strides=None, offset=0))
            if array.values in ("special", "ties"):
                yield _with_argument(program, value, replace(array, values="normal"))
    if program.target:
        for field in fields(Target):
            yield replace(program, target=replace(program.target, **{field.name: getattr(Target(), field.name)}))


def _with_argument(program: Program, old: Value, array: RandomArray) -> Program:
    new = replace(old, expression="", array=array)
    return replace(program, values=tuple(new if value is old else value for value in program.values))
