"""Attributes warnings to the user's line.

TabPFN's `stacklevel` counts the frames up to its caller, and bardist's overrides add frames, so its
warnings would name bardist's files. Filters by module would then miss them, and Python would hide
the deprecations. Intercepting them with `warnings.showwarning` is not thread-safe, so TabPFN's
calls skip those frames instead.
"""

import contextlib
import functools
import os
import warnings
from pathlib import Path
from types import ModuleType

from bardist.tabpfn._internals import UPSTREAM_DIRECTORY, WARNING_MODULES

_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"
_LIBRARY_PREFIXES = (
    _PACKAGE_PREFIX,
    f"{UPSTREAM_DIRECTORY}{os.sep}",
    contextlib.__file__.removesuffix(".py"),  # context managers wrap `fit`
)


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning from the line that called the estimator."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_LIBRARY_PREFIXES)


def skip_overrides_in_upstream_warnings() -> None:
    """Exclude this package's frames from the `stacklevel` of TabPFN's warnings.

    It changes nothing for a call that does not pass through this package.
    """
    proxy = ModuleType(warnings.__name__)
    vars(proxy).update(
        __getattr__=functools.partial(getattr, warnings),
        warn=functools.partial(warnings.warn, skip_file_prefixes=(_PACKAGE_PREFIX,)),
    )
    for module in WARNING_MODULES:
        vars(module).update(warnings=proxy)
