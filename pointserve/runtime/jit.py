"""The project's numba decorators and types."""

from collections.abc import Callable
from typing import Any, cast

import numba
from numba.extending import intrinsic

_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy"}


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call, with a disk cache, no GIL and strict IEEE floating point."""
    return cast(F, numba.njit(**_OPTIONS)(function))


def _define_popcount(_: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda _context, builder, _signature, args: builder.ctpop(args[0])


popcount: Callable[[Any], int] = intrinsic(_define_popcount)


def make_strided_array_type(dtype: Any, ndim: int) -> Any:
    """Return the numba type of an array with any strides, alignment and writability."""
    return numba.types.Array(dtype, ndim, "A", readonly=True, aligned=False)


def jit_with_signatures[F: Callable[..., Any]](*signatures: tuple[Any, ...]) -> Callable[[F], F]:
    """Like `jit`, but compile `signatures` at import and no others.

    Use it for kernels that read uploads, so that an unusual memory layout never triggers compilation in a request.
    """
    return cast(Callable[[Any], Any], numba.njit(list(signatures), **_OPTIONS))
