"""Comparisons whose failure says, in one line, what was wrong and where."""

from unittest import mock

import hypothesis
import numpy as np
from hypothesis.internal.conjecture import providers

import foveal
from foveal import reference
from foveal.reference._accuracy import FP8_L2_LIMIT, FP8_LSE_LIMIT, L2_LIMITS, LSE_LIMIT, errors, lse_errors
from support.data import BF16, E4M3, filled, poisoned
from support.devices import fetch, poisoned_workspace, put, run
from support.problems import operation_of, repeated

__tracebackhide__ = True

# The promised L2 error is an average, which a handful of elements can exceed by one rounding. So it is asked
# of results with enough elements, and every single row is held to a multiple of it.
ENOUGH_ELEMENTS = 256
ROW_ALLOWANCE = 3


def _where(wrong):
    """How many places are wrong, and which along each axis."""
    places = np.argwhere(wrong)
    axes = [np.unique(axis).tolist() for axis in places.T]
    spans = [str(axis) if len(axis) <= 6 else f"{len(axis)} of {axis[0]}..{axis[-1]}" for axis in axes]
    return f"{len(places)} of {wrong.size} ({' x '.join(spans)})"


def _first_wrong(name, wrong, actual, expected):
    if not wrong.any():
        return []
    first = tuple(np.argwhere(wrong)[0].tolist())
    values = f"{float(actual[first]):.7g}, expected {float(expected[first]):.7g}"
    return [f"{name} wrong at {_where(wrong)}: {name}{list(first)} = {values}"]


def _out_faults(out, expected, limit):
    """`expected` may be the first of several equal runs of rows."""
    if out.size == 0:
        return []
    width = out.shape[-1]
    expected = expected.astype(np.float32)
    with np.errstate(all="ignore"):
        error = out.astype(np.float32).reshape(-1, *expected.shape)
        error -= expected
        row_errors = np.sqrt(np.einsum("...d,...d", error, error)).reshape(out.shape[:-1]).astype(float)
    sizes = np.concatenate([np.linalg.norm(expected.astype(float), axis=-1)] * len(error))
    # A narrow row can cancel to nearly nothing, and fp16 cannot hold very small numbers to full precision.
    floor = (1 if width < 32 else 2.0**-12 if out.dtype == np.float16 else 1e-12) * width**0.5
    wrong = ~(row_errors <= ROW_ALLOWANCE * limit * np.where(sizes > 0, np.maximum(sizes, floor), 0))
    if wrong.any():
        row = tuple(np.argwhere(wrong)[0].tolist())
        right = expected[(row[0] % len(expected), *row[1:])]
        columns = errors(out[row], right)
        column = int(columns.argmax())
        return [
            f"out wrong in rows {_where(wrong)}, {np.isnan(row_errors).sum()} with NaN; "
            f"row {list(row)} is off by {row_errors[row] / max(sizes[row], 1e-30):.1e} "
            f"in columns {_where(columns >= columns.max() / 8)}, "
            f"[{column}] = {float(out[row][column]):.5g}, expected {right[column]:.5g}"
        ]
    squares = np.where(sizes > floor / 8, sizes, 0) ** 2
    if squares.any() and width * squares.sum() ** 2 / (squares**2).sum() >= ENOUGH_ELEMENTS:
        l2 = np.linalg.norm(row_errors) / np.linalg.norm(sizes)
        if l2 > limit:
            return [f"L2 error {l2:.2e} is over {limit:.0e}"]
    return []


def _faults(result, expected, times=1, limits=None):
    shapes = [(len(array) * times, *array.shape[1:]) for array in expected]
    if [array.shape for array in result] != shapes:
        return [f"shapes {[array.shape for array in result]}, expected {shapes}"]
    l2_limit, lse_limit = limits or (L2_LIMITS[result[0].dtype.name], LSE_LIMIT)
    faults = _out_faults(result[0], expected[0], l2_limit)
    for name, actual, once in zip(("lse", "max_logits"), result[1:], expected[1:], strict=False):
        right = np.concatenate([once] * times)
        faults += _first_wrong(name, lse_errors(actual, right) > lse_limit, actual, right)
        if actual.dtype != np.float32:
            faults.append(f"{name} is {actual.dtype}")
    return faults


def assert_close(result, expected, label="result", *, fp8=False):
    """Holds `(out, lse)` or `(out, lse, max_logits)` to the promised accuracy, with `fp8` of FP8 products."""
    if faults := _faults(
        fetch(tuple(result)), expected, limits=(FP8_L2_LIMIT, FP8_LSE_LIMIT) if fp8 else None
    ):
        raise AssertionError(f"{label}: {'; '.join(faults)}")


def assert_lse(actual, expected):
    """Within the promised accuracy. A finite `lse` stops at the end of fp32."""
    end = float(np.finfo(np.float32).max)
    expected = np.where(np.isfinite(expected), np.clip(expected, -end, end), expected)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=3e-5, atol=3e-5)


def assert_exactly(actual, expected, name="result"):
    """Equal numbers, whatever their types. `expected` is broadcast."""
    actual = fetch(actual)
    expected = np.broadcast_to(expected, actual.shape)
    with np.errstate(invalid="ignore"):
        wrong = actual.astype(float) != expected.astype(float)
    if faults := _first_wrong(name, wrong, actual, expected):
        raise AssertionError(faults[0])


def assert_same_bits(result, other, label="result"):
    for number, (actual, expected) in enumerate(zip(fetch(tuple(result)), fetch(tuple(other)), strict=True)):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
        bits = f"u{actual.itemsize}"
        wrong = actual.view(bits) != expected.view(bits)
        if faults := _first_wrong(f"output{number}", wrong, actual, expected):
            raise AssertionError(f"{label}: {faults[0]}")


def describe(case):
    def brief(value):
        if not isinstance(value, np.ndarray):
            return repr(value)
        if value.dtype.kind == "i" and value.ndim == 1 and value.size <= 10:
            return str(value.tolist()).replace(" ", "")
        strides = "" if value.flags.c_contiguous else f"/{value.strides}"
        return f"{value.dtype.name}{list(value.shape)}{strides}".replace(" ", "")

    return " ".join(f"{name}={brief(value)}" for name, value in case.items())


def expected_of(case):
    return getattr(reference, operation_of(case).__name__)(**case)


def _limits_of(case, kernel, out_type):
    """The promised errors. The CPU's and the portable kernels have no FP8 arithmetic to excuse them."""
    types = {case[name].dtype for name in case.keys() & {"q", "k", "kv", "extra_kv"}}
    if (
        case["q"].dtype == E4M3
        and types <= {E4M3, np.dtype(np.uint8)}
        and not kernel.startswith(("cpu", "sm80"))
    ):
        return FP8_L2_LIMIT, FP8_LSE_LIMIT
    return L2_LIMITS[(BF16 if BF16 in types else out_type).name], LSE_LIMIT


def check(device, case, *, schedule=None, times=1, expected=None, out_type=None):
    """Runs a sparse or dense case into a poisoned `out` and workspace, and compares it with the reference.

    With `schedule` the call takes a plan; with `times` its requests are repeated.
    `out_type` is for e4m3 queries.
    """
    out_type = out_type or (BF16 if case["q"].dtype == E4M3 else case["q"].dtype)
    operation, expected = operation_of(case), expected or expected_of(case | {"out": np.empty(0, out_type)})
    case = repeated(case, times) if times > 1 else case
    arguments = put(case, device)
    out = put(poisoned((*case["q"].shape[:-1], expected[0].shape[-1]), out_type), device)
    kernel = foveal.kernel_name(operation, **arguments, out=out)
    label = f"{kernel} {describe(case)}"
    try:
        if schedule is not None:
            label += f" schedule={schedule}"
            arguments = arguments | {"plan": foveal.plan(**arguments, schedule=schedule)}
        workspace = poisoned_workspace(device, foveal.workspace_size(operation, **arguments, out=out))
        result = fetch(operation(**arguments, out=out, workspace=workspace))
    except RuntimeError as error:
        raise AssertionError(f"{str(error).splitlines()[0]} <- {label}") from error
    if faults := _faults(result, expected, times, _limits_of(case, kernel, out_type)):
        raise AssertionError(f"{'; '.join(faults)} <- {label}")
    return result


def means(device, queries, keys=8, **options):
    """With equal scores, and value row j all j, a query gets the mean of its keys' numbers."""
    q, k = np.zeros((1, queries, 2, 64), BF16), np.zeros((1, keys, 1, 64), BF16)
    out, lse = run(device, foveal.attention, q, k, filled([np.arange(keys)], k.shape), **options)
    return out[0, ..., 0], lse[0]


def for_all(device, strategy, test, *, seed, examples):
    """Calls `test` with the same drawn values on every run. Shrinking would hold a GPU for too long."""
    phases = [hypothesis.Phase.generate] + ([hypothesis.Phase.shrink] if device == "cpu" else [])

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def drawn(value):
        test(value)

    # Hypothesis also draws the numbers that it finds in loaded modules, which depend on the tests before.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        drawn()
