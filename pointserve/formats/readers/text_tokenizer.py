"""numba kernels that count and parse rows of numbers in text."""

import numba
import numpy as np

from pointserve.cloud import Array
from pointserve.formats.readers.pointer_intrinsics import (
    WINDOW_BYTES,
    count_trailing_zeros,
    load_byte,
    load_word,
    match_byte_range,
)
from pointserve.runtime.jit import jit, jit_with_signatures, popcount

# Cell types. OTHER_NUMBER is NaN, infinity, or an integer with an exponent.
INTEGER, DECIMAL_POINT, DECIMAL_COMMA, OTHER_NUMBER, EMPTY, TEXT = range(6)

_TAB, _LF, _CR, _SPACE, _QUOTE, _HASH, _PLUS, _COMMA, _MINUS, _DOT, _SLASH, _ZERO = b'\t\n\r "#+,-./0'
_LOOKAHEAD_BYTES = WINDOW_BYTES + 8  # must remain for `scan_rows` to read without bounds checks
_LOWER_CASE_BIT = 32  # the bit that makes a letter lower case
_NAN, _INF = (int.from_bytes(word, "big") for word in (b"nan", b"inf"))
_FLOAT_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all that are exact in float64
_INT_POWERS_OF_TEN = 10 ** np.arange(9)
_BYTES = numba.types.Array(numba.uint8, 1, "C", readonly=True)
Span = tuple[int, int]  # an address and a length
_INT, _INTS = numba.int64, numba.int64[::1]


@jit
def _make_span(content: Array) -> Span:
    return numba.int64(content.ctypes.data), len(content)


@jit
def _peek_byte(text: Span, i: int) -> int:
    return load_byte(text[0] + i) if i < text[1] else _LF


@jit
def _match_newlines(address: int) -> int:
    return match_byte_range(address, _LF, _LF) | match_byte_range(address, _CR, _CR)


@jit
def _find_line_end(text: Span, i: int) -> int:
    while i + WINDOW_BYTES <= text[1]:
        ends = _match_newlines(text[0] + i)
        if ends:
            return i + count_trailing_zeros(ends)
        i += WINDOW_BYTES
    while not _is_newline(_peek_byte(text, i)):
        i += 1
    return i


@jit
def _is_newline(c: int) -> bool:
    return (c == _LF) | (c == _CR)


@jit
def _is_blank(c: int, separator: int) -> bool:
    return (c == _SPACE) | ((c == _TAB) & (c != separator))


@jit
def _seek_next_row(text: Span, i: int, keyword: Span, separator: int) -> int:
    """Return the offset of the next row's first cell. Skip empty rows, comments and lines without `keyword`."""
    c = _peek_byte(text, i)
    starts_number = ((c >= _ZERO) & (c <= _ZERO + 9) | (c == _MINUS)) & (keyword[1] == 0)
    return i if starts_number else _find_row(text, i, keyword, separator)


@jit
def _find_row(text: Span, i: int, keyword: Span, separator: int) -> int:
    while i < text[1]:
        start, c = i, _peek_byte(text, i)
        while (c == separator) | (c == _QUOTE) or (c <= _SPACE and not _is_newline(c)):
            i += 1
            c = _peek_byte(text, i)
        following = _peek_byte(text, i + 1)
        if keyword[1]:
            matched = 0
            while matched < keyword[1] and _peek_byte(text, i + matched) | _LOWER_CASE_BIT == _peek_byte(
                keyword, matched
            ):
                matched += 1
            if matched == keyword[1] and _peek_byte(text, i + matched) <= _SPACE:
                return i + matched
        elif c == _HASH:
            if separator and 65 <= following <= 90:  # a spreadsheet's #N/A is a value
                return start
        elif not _is_newline(c) and not (c == _SLASH and following == _SLASH):
            return start
        i = _find_line_end(text, i) + 1
    return text[1] + 1


@jit
def _split_double(value: float) -> tuple[float, float]:
    """Split `value` into high and low halves whose products are exact (Veltkamp's algorithm)."""
    scaled = value * 134217729.0
    high = scaled - (scaled - value)
    return high, value - high


@jit
def _scale_decimal(digits: int, power: int) -> float:
    """Return `digits` × 10^`power`, rounded as Python's `float` does for up to 18 digits and 22 decimal places."""
    high = float(digits)
    if power >= 0:
        return high * float(_FLOAT_POWERS_OF_TEN[power] if power <= 22 else 10.0**power) if digits else 0.0
    if power < -22:
        return high / 1e22 * float(10.0 ** float(power + 22))
    divisor = float(_FLOAT_POWERS_OF_TEN[-power])
    quotient = high / divisor
    if digits < 1 << 53:
        return quotient
    # `digits` is not exact in float64: compute the exact remainder of the division, and correct the quotient.
    (a, b), (c, d), product = _split_double(quotient), _split_double(divisor), quotient * divisor
    error = ((a * c - product) + a * d + b * c) + b * d
    return quotient + ((high - product) - error + (digits - int(high))) / divisor


@jit
def _parse_number(text: Span, i: int, allows_decimal_comma: bool) -> tuple[float, int, int]:
    """Parse the number at offset `i`. Return its value, cell type and end offset."""
    start, c = i, _peek_byte(text, i)
    sign = -1.0 if c == _MINUS else 1.0
    i += (c == _MINUS) | (c == _PLUS)
    first, digits, power, cell_type = i, 0, 0, INTEGER
    while True:
        c = _peek_byte(text, i)
        if _ZERO <= c <= _ZERO + 9:
            if digits < 10**17:
                digits, power = digits * 10 + (c - _ZERO), power - (cell_type != INTEGER)
            else:
                power += cell_type == INTEGER
        elif cell_type == INTEGER and (c == _DOT or (c == _COMMA and allows_decimal_comma)):
            cell_type = DECIMAL_POINT if c == _DOT else DECIMAL_COMMA
        else:
            break
        i += 1
    if i - first == (cell_type != INTEGER):
        word = (
            (_peek_byte(text, i) | _LOWER_CASE_BIT) << 16
            | (_peek_byte(text, i + 1) | _LOWER_CASE_BIT) << 8
            | _peek_byte(text, i + 2)
            | _LOWER_CASE_BIT
        )
        if (word != _NAN) & (word != _INF):
            return np.nan, EMPTY, start
        ending = _peek_byte(text, i + 3) | _LOWER_CASE_BIT  # as in infinity, and in nan(ind)
        return (
            np.nan if word == _NAN else sign * np.inf,
            OTHER_NUMBER,
            i + (8 if (ending == 105) | (ending == 40) else 3),
        )
    if c | _LOWER_CASE_BIT == 101:
        j, exponent, c = i + 1, 0, _peek_byte(text, i + 1)
        j += (c == _MINUS) | (c == _PLUS)
        while _ZERO <= _peek_byte(text, j) <= _ZERO + 9:
            exponent, i, j = min(exponent * 10 + _peek_byte(text, j) - _ZERO, 9999), j + 1, j + 1
        power, cell_type = power + (-exponent if c == _MINUS else exponent), cell_type or OTHER_NUMBER
    return sign * _scale_decimal(digits, power), cell_type, i


@jit
def _parse_eight_digits(word: int) -> int:
    """Parse eight ASCII digits, the first in the lowest byte, by SWAR: combine pairs, then fours, then all eight."""
    word = (word & 0x0F0F0F0F0F0F0F0F) * (10 << 8 | 1) >> 8
    word = (word & 0x00FF00FF00FF00FF) * (100 << 16 | 1) >> 16
    return (word & 0x0000FFFF0000FFFF) * (10_000 << 32 | 1) >> 32


@jit
def _append_digits(prefix: int, address: int, count: int) -> int:
    """Append the `count` digits (1 to 16) at `address` to the integer `prefix`."""
    if count > 8:
        prefix, address, count = prefix * 10**8 + _parse_eight_digits(load_word(address)), address + 8, count - 8
    return prefix * int(_INT_POWERS_OF_TEN[numba.uint64(count)]) + _parse_eight_digits(
        load_word(address) << 64 - 8 * count
    )


@jit
def _parse_short_decimal(address: int, count: int, fraction_digits: int) -> float:
    """Parse `count` integer digits and `fraction_digits` digits after a decimal point, at most eight in total."""
    after_point = -256 << 8 * count - 8
    word = load_word(address) & ~after_point | load_word(address + 1) & after_point
    return _parse_eight_digits(word << 64 - 8 * (count + fraction_digits)) / float(
        _FLOAT_POWERS_OF_TEN[numba.uint64(fraction_digits)]
    )


@jit
def _parse_long_decimal(address: int, count: int, fraction_digits: int) -> float:
    digits = _append_digits(0, address, count)
    return (
        _scale_decimal(_append_digits(digits, address + count + 1, fraction_digits), -fraction_digits)
        if fraction_digits
        else float(digits)
    )


@jit
def _match_delimiters(address: int, delimiter: int) -> int:
    """Return a bit for each byte of the window that is neither a digit nor a minus sign that starts a cell."""
    signs = match_byte_range(address, _MINUS, _MINUS) & (match_byte_range(address, delimiter, delimiter) << 1 | 1)
    return ~(match_byte_range(address, _ZERO, _ZERO + 9) | signs)


@jit_with_signatures((_BYTES, _INT, _BYTES, _INT))
def count_rows(content: Array, i: int, keyword_bytes: Array, separator: int) -> int:
    text, keyword = _make_span(content), _make_span(keyword_bytes)
    row_count, i = 0, _seek_next_row(text, i, keyword, separator)
    while i <= text[1]:
        while not keyword[1] and i + WINDOW_BYTES < text[1]:  # one window per iteration, while lines start with numbers
            after = text[0] + i + 1
            starts = _match_newlines(after - 1) & ~_match_newlines(after)
            if starts & ~(match_byte_range(after, _ZERO, _ZERO + 9) | match_byte_range(after, _MINUS, _MINUS)):
                break
            row_count, i = row_count + popcount(numba.uint64(starts)), i + WINDOW_BYTES
        row_count, i = row_count + 1, _seek_next_row(text, _find_line_end(text, i) + 1, keyword, separator)
    return row_count


@jit_with_signatures((_BYTES, _INT, _BYTES, _INT, numba.float64[::1], numba.uint8[::1], _INTS, _INTS))
def scan_rows(
    content: Array,
    i: int,
    keyword_bytes: Array,
    separator: int,
    values: Array,
    cell_types: Array,
    lengths: Array,
    starts: Array,
) -> tuple[int, int]:
    """Parse complete rows from offset `i` until `values` or `lengths` is full. Return the row count and next offset.

    A `separator` of 0 means any run of blanks. After a keyword, as in OBJ, a slash ends a value.
    """
    text, keyword, value_count = _make_span(content), _make_span(keyword_bytes), 0
    delimiter = separator or _SPACE
    for row in range(len(lengths)):
        i = starts[row] = _seek_next_row(text, i, keyword, separator)
        if i > text[1]:
            return row, i
        first_value, start = value_count, i
        while True:
            # Fast path for digits with an optional minus and point. A window's delimiters are found at once, so that
            # the CPU can overlap several cells, with no branch on their lengths.
            if i + _LOOKAHEAD_BYTES < text[1] and value_count + WINDOW_BYTES < len(values):
                window = cell = text[0] + i
                delimiter_mask, c = _match_delimiters(window, delimiter), delimiter
                while delimiter_mask and c == delimiter:
                    is_negative = load_byte(cell) == _MINUS
                    digit = cell + is_negative
                    point = window + count_trailing_zeros(delimiter_mask)
                    delimiter_mask = delimiter_mask & delimiter_mask - 1
                    end, fraction_digits, after = point, 0, load_byte(point)
                    if after == _DOT and delimiter_mask:
                        end = window + count_trailing_zeros(delimiter_mask)
                        delimiter_mask = delimiter_mask & delimiter_mask - 1
                        fraction_digits, after = end - point - 1, load_byte(end)
                    integer_digits = point - digit
                    if not integer_digits or (after != delimiter and not _is_newline(after)):
                        break
                    if integer_digits + fraction_digits <= 8:
                        value = _parse_short_decimal(digit, integer_digits, fraction_digits)
                    elif integer_digits <= 16 and fraction_digits <= 16 and integer_digits + fraction_digits <= 18:
                        # An int64 holds 18 digits.
                        value = _parse_long_decimal(digit, integer_digits, fraction_digits)
                    else:
                        break
                    values[numba.uint64(value_count)] = -value if is_negative else value
                    cell_types[numba.uint64(value_count)] = DECIMAL_POINT if end > point else INTEGER
                    value_count, c, cell = value_count + 1, after, end + 1
                i += cell - window
                if c != delimiter:
                    i -= 1
                    break
                if cell > window:
                    continue
            c = _peek_byte(text, i)
            while _is_blank(c, separator):
                i += 1
                c = _peek_byte(text, i)
            if not separator and (_is_newline(c) or c == _HASH):
                break
            if value_count == len(values):
                return row, start - keyword[1]
            is_quoted = c == _QUOTE
            value, cell_type, i = _parse_number(text, i + is_quoted, is_quoted or separator != _COMMA)
            if is_quoted and _peek_byte(text, i) == _QUOTE:
                i, is_quoted = i + 1, False
            c = _peek_byte(text, i)
            if is_quoted or not (c == _SLASH and keyword[1]):
                while separator and _is_blank(c, separator):
                    i += 1
                    c = _peek_byte(text, i)
                if is_quoted or not (c == separator or _is_newline(c) or _is_blank(c, separator)):
                    value, cell_type = np.nan, TEXT
            while not _is_newline(c) and (is_quoted or not (c == separator if separator else _is_blank(c, 0))):
                is_quoted ^= c == _QUOTE
                i += 1
                c = _peek_byte(text, i)
            values[value_count], cell_types[value_count] = value, cell_type
            value_count += 1
            if separator:
                if c != separator:
                    break
                i += 1
        lengths[row], i = value_count - first_value, (i if _is_newline(c) else _find_line_end(text, i)) + 1
    return len(lengths), i
