"""Modules that a checkpoint can reference by class path, without an import at load time."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import nn


class Registered(nn.Module):
    """A module whose subclasses are registered under their class paths when they are defined."""

    _noun: ClassVar[str]  # the term for this class in error messages
    _registry: ClassVar[dict[str, type[Registered]]] = {}
    _arguments: dict[str, Any]

    def __init_subclass__(cls) -> None:
        Registered._registry[cls._get_class_path()] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # The arguments are recorded here, so that subclasses need no serialization code.
        module = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        module._arguments = dict(zip(names, args, strict=False)) | kwargs
        return module

    @classmethod
    def _get_class_path(cls) -> str:
        """The registry key. For inrole's classes it omits the file, so that they can move within their package."""
        module_name = cls.__module__
        if module_name.startswith("inrole."):
            module_name = module_name.rpartition(".")[0]
        return f"{module_name}.{cls.__name__}"

    @staticmethod
    def is_defined(class_path: str) -> bool:
        """Whether a class is registered under `class_path`."""
        return class_path in Registered._registry

    def to_spec(self) -> dict[str, Any]:
        """Class path and arguments as plain data. The arguments are `None` if they are not plain data."""
        try:
            arguments = json.loads(json.dumps(self._arguments))
        except TypeError:
            arguments = None
        return {"class_path": self._get_class_path(), "init_args": arguments}

    @classmethod
    def from_spec(cls, spec: Self | str | Mapping[str, Any]) -> Self:
        """Build an instance. Nothing is imported, so its class must be defined already.

        Args:
            spec: A class name, a class path, the result of `to_spec`, or an instance, which is returned unchanged.
        """
        if isinstance(spec, cls):
            return spec
        if isinstance(spec, nn.Module):
            raise ValueError(f"The {cls._noun} must be a {cls.__name__}, got {type(spec).__name__}.")
        name = spec if isinstance(spec, str) else spec["class_path"]
        arguments = {} if isinstance(spec, str) else spec.get("init_args", {})
        subclasses = {
            path: subclass
            for path, subclass in cls._registry.items()
            if issubclass(subclass, cls) and subclass is not cls
        }
        matching_paths = [path for path in subclasses if name in (path, path.rpartition(".")[2])]
        if len(matching_paths) != 1:
            raise ValueError(
                f"The {cls._noun} {name!r} is not exactly one of {sorted(subclasses)}. "
                "Import its module first, or name it in the config."
            )
        if arguments is None:
            raise ValueError(f"The arguments of the {cls._noun} {name!r} could not be saved. Pass it yourself.")
        return subclasses[matching_paths[0]](**arguments)
