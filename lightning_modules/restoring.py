"""Rebuilding a module, or a subclass of one, from its checkpoint."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from inrole.models.checkpoint import CHECKPOINT_KEY
from inrole.utils.init_arguments import is_plain


def get_library_class(cls: type) -> type:
    """`ResponseGenerator` or `ProfilePretrainer`, whichever `cls` is or derives from."""
    return next(base for base in cls.__mro__ if base.__module__.startswith("inrole."))


def get_parameter_names(cls: type) -> set[str]:
    """The named parameters of the constructor of `cls`."""
    parameters = inspect.signature(cls).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def describe_subclass(module: Any) -> dict[str, Any] | None:
    """The class of `module` and its constructor's arguments, if it is a subclass with a constructor of its own."""
    owner, arguments = next(iter(module.init_arguments.items()))
    if owner is get_library_class(type(module)):
        return None
    saved = {name: value for name, value in arguments.items() if is_plain(value)}
    unsaved = [name for name in arguments if name not in saved]
    return {"class_path": f"{owner.__module__}.{owner.__qualname__}", "arguments": saved, "unsaved": unsaved}


def resolve_arguments(
    cls: type, checkpoint: Mapping[str, Any], overrides: Mapping[str, Any], path: str | Path
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the constructor arguments that rebuild a checkpoint: those of `cls`, and those of its library class.

    Args:
        cls: The class to instantiate.
        checkpoint: The loaded checkpoint.
        overrides: Arguments that replace the checkpoint's.
        path: The checkpoint's path, for error messages.
    """
    library_class = get_library_class(cls)
    library_names = get_parameter_names(library_class)
    settings = {**checkpoint["hyper_parameters"], **overrides}
    library_arguments = {name: value for name, value in settings.items() if name in library_names}
    subclass = checkpoint[CHECKPOINT_KEY].get("subclass")
    if subclass:
        missing = [name for name in subclass["unsaved"] if name not in library_names and name not in overrides]
        if missing:
            raise ValueError(
                f"{path} does not store the argument {missing[0]!r} of {subclass['class_path']}, because it is not "
                f"plain data. Pass it: load_from_checkpoint(path, {missing[0]}=...)."
            )
        arguments = {name: settings.get(name) for name in subclass["unsaved"]} | subclass["arguments"]
        arguments |= {
            name: value for name, value in overrides.items() if name in arguments or name not in library_names
        }
    else:
        arguments = settings

    parameters = inspect.signature(cls).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        accepted_names = get_parameter_names(cls)
        if unknown := sorted(arguments.keys() - accepted_names - library_names):
            origin = f" It was saved by {subclass['class_path']}." if subclass else ""
            raise ValueError(f"Cannot load {path}: {cls.__name__} has no argument {unknown[0]!r}.{origin}")
        arguments = {name: value for name, value in arguments.items() if name in accepted_names}
    return arguments, library_arguments


def load_all_weights(
    module: nn.Module, checkpoint: Mapping[str, Any], replaced_prefixes: tuple[str, ...], path: str | Path
) -> None:
    """Load a checkpoint's weights, and raise `ValueError` on a missing or unexpected key.

    Args:
        module: The module to load into.
        checkpoint: The loaded checkpoint.
        replaced_prefixes: State-dict keys with these prefixes are neither loaded nor required.
        path: The checkpoint's path, for error messages.
    """
    weights = {
        name: value for name, value in checkpoint["state_dict"].items() if not name.startswith(replaced_prefixes)
    }
    try:
        missing, unexpected = module.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise ValueError(f"The weights of {path} do not fit {type(module).__name__}: {error}") from error
    if unexpected:
        subclass = checkpoint[CHECKPOINT_KEY].get("subclass")
        origin = subclass["class_path"] if subclass else "the class that saved it"
        raise ValueError(
            f"{path} has {len(unexpected)} weights that {type(module).__name__} does not take, such as "
            f"{unexpected[0]}. Load it with {origin}."
        )
    missing = [name for name in missing if not name.startswith(replaced_prefixes)]
    if missing:
        raise ValueError(
            f"{path} lacks {len(missing)} weights of {type(module).__name__}, such as {missing[0]}. To start from "
            "its weights, give it as the backbone, or as init_from in pre-training."
        )
