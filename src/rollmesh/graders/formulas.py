"""Comparing answers with math-verify, and keeping it from taking one number for another."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rollmesh.graders.numbers import NUMBER, is_piece, only_number, plain, value_of

_E_NOTATION = re.compile(r"(?<![A-Za-z\d_.^])(\d++\.?\d*+|\.\d++)[eE][-+]?\d{1,3}(?!\d|\.\d|[\^_A-Za-z\\(])")
_MAY_BE_EULER = re.compile(r"\d+e[-+][1-9]\d?")
_MATH_MODE = re.compile(r"((?<!\\)\$\$?[^$]++\$\$?|\\\(.{1,999}?\\\)|\\\[.{1,999}?\\\])", re.DOTALL)
_BASE = re.compile(r"(?<![A-Za-z\d^])\d++_\{?(\d+)")
_DIGITS = re.compile(r"-?\d*\.?\d+")
# math-verify rounds to six places, which is fewer than six digits below this.
_SMALL = 0.1
_SIX_DIGITS = 5e-6


def is_equivalent(answer: str, reply: str) -> bool:
    """Whether a reply, or the answer that was marked in it, says the same as a task's answer."""
    from math_verify import verify

    if answer.strip() and answer.replace("$", "").split() == reply.replace("$", "").split():
        return True
    # In a formula, `2e-1` may be twice Euler's number less one.
    doubtful = not _E_NOTATION.fullmatch(answer.lstrip("-")) and _MAY_BE_EULER.search(f"{answer} {reply}")
    for euler in (False, True) if doubtful else (False,):
        expected, given = _read_answer(answer, euler), _read_reply(reply, euler)
        if verify(expected, given) and _small_numbers_agree(expected[0], given[0]):
            # It drops the base of `52_8`, and would take that for 52.
            return _BASE.findall(answer)[-1:] == _BASE.findall(str(given[-1]))[-1:]
    return False


def _read_answer(answer: str, euler: bool) -> list[Any]:
    text = _spelled_out(answer, euler)
    if not (parsed := _parse(text) if re.search(r"(?<!\\)\$.+\$", text) else _parse_formula(text)):
        raise ValueError(f"math-verify can't read the task's answer {answer!r:.80}")
    return parsed


def _read_reply(reply: str, euler: bool) -> list[Any]:
    text = _spelled_out(reply, euler)
    words = re.search(r"[A-Za-z]{3}|\bis\b", re.sub(r"\\text\{[^}]*\}|\\[A-Za-z]+(\{[a-z]+\})?|sqrt", "", text))
    return _parse(text) if words or re.search(r"(?<!\\)\$|\\[(\[]|\n", text.strip()) else _parse_formula(text)


def _parse_formula(latex: str) -> list[Any]:
    """The whole of it or nothing. By default, math-verify would go on to take some number out of it."""
    from math_verify import LatexExtractionConfig, parse

    if re.search(r"\d\.\d+\.\d", latex):
        return [latex]  # It would read `1.200.000` as a product, and only compares a string with a string.
    parsed: list[Any] = parse(f"\\boxed{{{latex.strip()}}}", [LatexExtractionConfig()], extraction_mode="first_match")
    return parsed


def _parse(prose: str) -> list[Any]:
    """Outside LaTeX, math-verify finds the answer's place, but reads only as far as the first digits go."""
    from math_verify import parse

    parts = _MATH_MODE.split(prose)
    parts[::2] = [NUMBER.sub(_in_digits, plain(part)) for part in parts[::2]]
    # With a space before the full stop, it would read `3/8 .` as 3.
    prose = re.sub(r" \.(?!\d)", ".", "".join(parts))
    parsed: list[Any] = parse(prose)
    if parsed and (found := only_number(str(parsed[-1]).lstrip("(").rstrip(" +-*/(),."))) is not None:
        same = [number for number in NUMBER.finditer(plain(prose)) if value_of(number) in (found, -found)]
        if same and all(map(is_piece, same)):
            return []
    return parsed


def _in_digits(number: re.Match[str]) -> str:
    if _DIGITS.fullmatch(number[0]) or is_piece(number) or (value := value_of(number)) is None:
        return number[0]
    return f" {_exact(value, '{}/{}')}"


def _spelled_out(text: str, euler: bool) -> str:
    """The text with its numbers in notations that math-verify knows. It takes the e of `6e4` for Euler's number."""

    def in_full(number: re.Match[str]) -> str:
        return number[0] if euler and _MAY_BE_EULER.fullmatch(number[0]) else f"{Decimal(number[0]):f}"

    text = _E_NOTATION.sub(in_full, text)
    # Letters that are neither set as text nor a word may be variables, which `only_number` would take for a unit.
    letters = re.search(
        "[A-Za-z]", re.sub(r"\\(text|mathrm|mbox)\b.*|\\[A-Za-z]+|[A-Za-z]{4,}|x ?10|\de|m[²³]", "", text)
    )
    if letters or (euler and _MAY_BE_EULER.search(text)) or (value := only_number(text)) is None:
        return text
    written = NUMBER.search(plain(text))
    # A decimal stays one, so that 0.333333 is still a third.
    digits = written[0] if written and _DIGITS.fullmatch(written[0]) else _exact(value)
    return digits + ("\\%" if re.search("%|percent", text) else "")


def _exact(value: Fraction, form: str = "\\frac{{{}}}{{{}}}") -> str:
    # Unlike `str`, Decimal has no limit on an integer's digits.
    above, below = Decimal(value.numerator), Decimal(value.denominator)
    return f"{above}" if below == 1 else form.format(above, below)


def _small_numbers_agree(expected: Any, given: Any) -> bool:
    """To math-verify, 8.1e-12 is 0. Here a small number must be right to six digits, as a larger one must."""
    ones, others = _sizes(expected), _sizes(given)
    if len(ones) != len(others):
        return True
    pairs = zip(sorted(ones), sorted(others), strict=True)
    return all(size >= _SMALL or abs(a - b) <= _SIX_DIGITS * size for a, b in pairs for size in [max(abs(a), abs(b))])


def _sizes(parsed: Any) -> list[Any]:
    """The real numbers that a parsed answer is or lists."""
    import sympy  # type: ignore[import-untyped]

    if isinstance(parsed, sympy.Eq):
        return _sizes(parsed.rhs)
    if isinstance(parsed, sympy.And):
        return _sizes(parsed.args[-1])
    if isinstance(parsed, sympy.MatrixBase):
        return [size for item in parsed for size in _sizes(item)]
    if isinstance(parsed, sympy.Set | sympy.Tuple):
        return [size for item in parsed.args for size in _sizes(item)]
    if not isinstance(parsed, sympy.Expr) or not parsed.is_number:
        return []
    value = parsed.doit().evalf()
    # A sum that cancels comes out as a number with no correct digit, which is not comparable.
    return [value] if value.is_Number and value.is_finite and value.is_comparable else []
