"""Keywords that could be meant for tpumem or for the user's function."""

import functools
import inspect
import numbers
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tpumem.model import Device, TpumemError

F = TypeVar("F", bound=Callable[..., Any])


def checks_keywords(ours: F) -> F:
    """For `ours(fn, *args, **kwargs)`, which keeps its own keywords and passes the rest to `fn`."""
    options = inspect.getfullargspec(ours).kwonlyargs

    @functools.wraps(ours)
    def checked(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        for name, is_required in _unfilled_parameters(fn, len(args)).items():
            if name not in options or name not in kwargs:
                continue
            value = kwargs[name]
            if name == "device" and isinstance(value, str | Device) and not is_required:
                continue  # most of jax.numpy has a device=, which takes no name
            message = (
                f"{name}= is an option of tpumem.{ours.__name__}, so the function does not get it. "
                f"Pass the function's by position, through a lambda if need be"
            )
            if is_required or not (value is None or isinstance(value, numbers.Real | str)):
                raise TpumemError(message)
            warnings.warn(f"{message}.", stacklevel=2)
        return ours(fn, *args, **kwargs)

    return cast(F, checked)


def _unfilled_parameters(fn: Any, positional: int) -> dict[str, bool]:
    """The parameters of `fn` that are left for keywords, and whether each is required."""
    try:
        signature = inspect.signature(fn)
        filled = {
            *signature.bind_partial(*[None] * positional).arguments,
            *getattr(fn, "keywords", ()),
        }
    except (TypeError, ValueError):
        return {}
    return {n: p.default is p.empty for n, p in signature.parameters.items() if n not in filled}
