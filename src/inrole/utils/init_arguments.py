"""Recording constructor arguments, so that checkpoints and loggers need no code in a subclass."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass
from numbers import Integral, Real
from os import PathLike
from typing import Any, Self

from inrole.utils.registry import Registered


def to_plain(value: Any) -> Any:
    """Convert `value` to built-in types, which `torch.load` reads under `weights_only`.

    Raises:
        TypeError: If `value` has no such form.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Real):  # such as a NumPy scalar
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, PathLike):
        return str(value)
    if isinstance(value, Registered):
        return value.to_spec()
    if is_dataclass(value) and not isinstance(value, type):
        return to_plain(asdict(value))
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [to_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise TypeError(f"{type(value).__name__} is not plain data")


def is_plain(value: Any) -> bool:
    """Whether `value` consists of built-in types already, so that saving it loses nothing."""
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def describe_value(value: Any) -> Any:
    """`to_plain(value)`, or else the name of its type."""
    try:
        return to_plain(value)
    except TypeError:
        return f"<{type(value).__name__}>"


class InitArgumentsMixin:
    """Records the arguments of each `__init__` in the class hierarchy, with their defaults.

    Attributes:
        init_arguments: The arguments by the class whose `__init__` received them, the most derived class first.
    """

    init_arguments: dict[type, dict[str, Any]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _wrap_init(cls, vars(cls)["__init__"])  # type: ignore[method-assign]

    def _summarize_argument(self, name: str, value: Any) -> Any:
        """Return the form in which `value`, the argument `name`, is recorded."""
        return value

    @classmethod
    def _construct_with_arguments(
        cls, arguments: Mapping[str, Any], base: type, base_arguments: Mapping[str, Any]
    ) -> Self:
        """`cls(**arguments)`, in which `base.__init__` receives `base_arguments` whatever a subclass passes to it."""
        instance = cls.__new__(cls)
        vars(instance)["_forced_arguments"] = {base: base_arguments}
        cls.__init__(instance, **arguments)
        return instance


def _wrap_init(owner: type, init: Callable[..., None]) -> Any:
    signature = inspect.signature(init, annotation_format=Format.FORWARDREF)

    @functools.wraps(init)
    def record_and_init(self: InitArgumentsMixin, *args: Any, **kwargs: Any) -> None:
        forced_arguments = vars(self).get("_forced_arguments", {}).pop(owner, None)
        if forced_arguments is not None:
            args = ()
            kwargs = dict(forced_arguments)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                arguments |= value
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                arguments[name] = value
        recorded = {name: self._summarize_argument(name, value) for name, value in arguments.items()}
        vars(self).setdefault("init_arguments", {})[owner] = recorded
        init(self, *args, **kwargs)

    return record_and_init
