"""The promise as an assertion: `==`, with any NaN equal to any NaN."""

import numpy as np


def assert_identical(actual, expected, label=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if actual.dtype.kind == "c":
        actual, expected = (np.stack([x.real, x.imag]) for x in (actual, expected))
    wide = [x.astype(np.float64) for x in (actual, expected)]
    np.testing.assert_array_equal(*wide, err_msg=label)
