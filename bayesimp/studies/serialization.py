"""Sending an experiment to worker processes.

Functions that a worker cannot import, such as lambdas and those of a notebook, are sent by value.
"""

import io
import pickle
from annotationlib import ForwardRef
from types import FunctionType
from typing import Any

import cloudpickle

from bayesimp.errors import ModelError
from bayesimp.studies.replication import Experiment, MethodResults


class _Pickler(cloudpickle.Pickler):
    """Handles annotations that name an undefined type, which cloudpickle cannot pickle."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ForwardRef):
            # The original, as in a dataclass field, holds every global variable of its module.
            return ForwardRef, (value.__forward_arg__,)
        try:
            return super().reducer_override(value)
        except NameError:
            if not isinstance(value, FunctionType):
                raise
            return super().reducer_override(_copy_without_annotations(value))


def _copy_without_annotations(function: FunctionType) -> FunctionType:
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
        function.__kwdefaults__,
    )
    copy.__dict__.update(function.__dict__)
    return copy


def serialize_experiment(experiment: Experiment) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(experiment)
    except Exception as error:
        raise ModelError(
            f"generate, ampute or a method cannot be sent to worker processes ({error}). Create "
            "open files, connections and locks inside the function, or use a ThreadPoolExecutor."
        ) from error
    return buffer.getvalue()


def replicate_serialized(payload: bytes, replication_index: int) -> MethodResults:
    """Run one replication in a worker. `payload` is from `serialize_experiment`."""
    try:
        experiment = pickle.loads(payload)
    except (AttributeError, ImportError) as error:
        raise ModelError(
            f"A worker process cannot load generate, ampute or a method ({error}). Define that "
            "object in a module that the workers can import."
        ) from error
    return experiment.run_replication(replication_index)
