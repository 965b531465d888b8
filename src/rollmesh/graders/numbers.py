"""Numbers as people and LaTeX write them. A notation is read rightly or not at all, never as another number."""

import re
import unicodedata
from fractions import Fraction

# Enough for the longest integer that Python reads. It keeps the cost of a long output flat.
_WINDOW = 5000
_LARGEST_POWER = 1000
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")

_FUNCTION = r"(?:sqrt|cbrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp)"
# One letter beside a number is a variable, unless it is a usual unit.
_UNIT = rf"(?!(?:pi|{_FUNCTION}(?<!sec)|squared|cubed|factorial|bn|mn)\b)(?:[A-Za-zµμ]{{2,}}+|[ghlmsACFJKLNVW]\b)"

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++|\.(?=/\d|[eE][-+]?\d))?|\.\d++)"
_WHOLE = r"(?:[-+]?\d++(?!\.\d)|\{\ ?[-+]?\d++\ ?\}|\([-+]?\d++\))"
NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![A-Za-z\d)}}])-[$€£¥]? | (?<=[=(])\ ?-\ | \b[Nn]egative\ )?
    (?: (?:(?P<whole>\d++)\ ?)? \\frac\{{(?P<above>-?{_DECIMAL})\}}\{{(?P<below>-?{_DECIMAL})\}}
      | (?P<mixed>\d++)\ (?P<part>\d++)/(?P<parts>\d++)
      | (?P<start>\d*+\.\d*+) \\(?:overline|bar)\{{(?P<period>\d++)\}}
      | (?P<value>{_DECIMAL})
        (?: (?:[eE](?=[-+]?\d) | \ ?[*x]\ ?10\ ?\^\ ?) (?P<tens>{_WHOLE})
          | \ ?\^\ ?(?P<power>{_WHOLE})
          | \ ?/\ ?(?P<divisor>-?{_DECIMAL}) )?
    )
    (?: \ (?P<scale>(?i:{"|".join(_SCALES)}))\b )?
    """,
    re.VERBOSE,
)

_TYPESETTING = (
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|fbox|underline|boldsymbol|operatorname) ?"
    r"\{((?:[^{}]|\{[^{}]*+\}){0,200}+)\}"
)
_REWRITES = [
    (r"[\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}\N{NON-BREAKING HYPHEN}]", "-"),
    (r"\\(?:times|cdot)(?![a-z])|[\N{MULTIPLICATION SIGN}·⋅]", "*"),
    (r"\\div(?![a-z])|[÷\N{FRACTION SLASH}]", "/"),
    (r"(?<=\d)\*\*(?=\(?-?\d)", "^"),
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}])(?=\d{3}(?!\d))", ","),
    *[(_TYPESETTING, r" \1 ")] * 2,
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    (r"\\(?:left|right|displaystyle|!)(?![a-z])", ""),
    (r"(?<!\\)\\(?:[,;: ]|q?quad)|~", " "),
    (r"[^\S\n]+", " "),
    (r"\\([$%])", r"\1"),
    (r"\\[dtc]?frac ?(?:\{ ?([^{} ]*+) ?\}|(\d)) ?(?:\{ ?([^{} ]*+) ?\}|(\d))", r"\\frac{\1\2}{\3\4}"),
    (rf"(?<![\\A-Za-z])({_UNIT}) ?\^ ?(?:-?\d(?!\d)|\{{ ?-?\d ?\}})", r"\1"),
]
_COMPILED_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]

_OPERAND = r"(?:[\d)}!π]|(?<![A-Za-z'])[A-Za-z]|\\[A-Za-z]+|\bpi)"
# What makes a number only a piece of something, when that stands before it or after it.
_BEFORE = re.compile(
    rf"""(?: (?: [\^_√∛±] | \\(?:pm|mp|pi|choose|over|b?mod) | (?<![A-Za-z]){_FUNCTION} | root\ of | \bminus )\ ?
           | {_OPERAND} (?: [-+*/] | \*\* | \ [-+*/]\  ) [$€£¥]?
           | \d (?: [.:'] | \ x\ | x )?
           | (?: \\[A-Za-z]+ | [\^_}}\]] )\ ? \{{ (?:[^{{}}]|\{{[^{{}}]*\}})*
           | (?: [A-Za-z\d)}}^/√] | {_FUNCTION}\ ) \( [^()\n]*
           | (?<!\\)[(\[] (?:[^()\[\]\nA-Za-z]|\\[A-Za-z]++)*,\ ?
           | (?: [≤≥≠] | \\(?:[lgn]eq?(?:slant)?) | {_OPERAND}\ [<>] | \\\\ | log\ ?_(?:\d|\{{\w+\}}) )\ ?
           | (?:\A|\$|\\[(\[])\ ?-\
          )\Z""",
    re.VERBOSE,
)
_AFTER = re.compile(
    rf"""\ ?(?: [\^√π±∞] | \\(?!(?:Omega|mu|AA|end|dots|ldots|checkmark|square|blacksquare)\b)[A-Za-z]
              | (?:pi|{_FUNCTION}(?<!sec)|squared|cubed|factorial|bn|mn)\b | [iknxyz]\b(?![.']\w) )
        | ,\ ?[-+]?(?:\\infty|∞) | _\w | _\{{ | \( | !(?:[$}}]|\\\)) | \)\ ?[\^/] | [.:']\d | (?!{_UNIT})[A-Za-z]
        | (?: [-+*] | \ [-+*]\  ) (?: \\[A-Za-z] | [\d(π√] | (?:pi|[A-Za-z])\b )
        | \ ?/\ ? (?: \\[A-Za-z] | [\d(π√] | (?!{_UNIT})[A-Za-z] )""",
    re.VERBOSE,
)
# Digits in groups that are no thousands as English writes them: `12,5`, `1.234,5`, `1,00,000`, `1 200`, `2 and 1/2`.
_DOUBTFUL = re.compile(
    r"(?<![\d,])(?:\d++(?:\.\d{3})*,\d++|\d{1,2}(?:,\d\d)+,\d{3}(?:\.\d+)?"
    r"|\d{1,3}(?: \d{3})+(?:\.\d+)?|\d+ and \d+/\d+)\Z"
)
_RANGE = re.compile(r"[A-Za-z] \d+-\Z")
_ALONE_BEFORE = re.compile(r"(?:\$|\\[(\[])? ?[+$€£¥]? ?")
_ALONE_AFTER = re.compile(rf"(?: ?[%°$€£¥]| ?\\[)\]]|(?:[ /]|(?<=[°$])){_UNIT}| [^\W\dA-Za-zπ]+)*+ ?\.?")


def last_number(text: str) -> Fraction | None:
    """The text's last number. None if that is only a piece of a formula, as the 3 of `2\\sqrt{3}` is."""
    last_digit = re.match(r".*[\d¼-¾⅐-⅞]", text, re.DOTALL)
    end = last_digit.end() if last_digit else 0
    cut = max(0, end - _WINDOW)
    text = plain(text[cut : end + 100])
    numbers = list(NUMBER.finditer(text))
    if not numbers or (cut and not numbers[-1].start()) or is_piece(numbers[-1]):
        return None
    return value_of(numbers[-1])


def only_number(text: str) -> Fraction | None:
    """The number that the text is, apart from a currency or a unit. `12,5` and `(3)` could mean two things."""
    text = plain(text).strip() if len(text) <= _WINDOW else ""
    number = NUMBER.search(text)
    if not number or number["mixed"] or is_piece(number):
        return None
    alone = _ALONE_BEFORE.fullmatch(text, 0, number.start()) and _ALONE_AFTER.fullmatch(text, number.end())
    return value_of(number) if alone else None


def plain(text: str) -> str:
    """One spelling for each sign, no LaTeX that only sets type, and no powers of units."""
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", _as_fraction, text)
    for pattern, replacement in _COMPILED_REWRITES:
        text = pattern.sub(replacement, text)
    return text


def is_piece(number: re.Match[str]) -> bool:
    """Whether what stands around a match of `NUMBER` gives it another value, or leaves that in doubt."""
    text, (start, end) = number.string, number.span()
    before = text[max(0, start - 80) : start]
    if _BEFORE.search(before) and not _RANGE.search(before):
        return True
    doubtful = _DOUBTFUL.search(text[max(0, start - 80) : end])
    if doubtful and len(doubtful[0]) > len(number[0]):
        return True
    return bool(_AFTER.match(text, end)) or (not before.strip() and text[end:].strip() == "!")


def value_of(number: re.Match[str]) -> Fraction | None:
    try:
        value = _unsigned(number) * Fraction(10) ** _SCALES.get((number["scale"] or "").lower(), 0)
    except (ValueError, ZeroDivisionError):
        return None
    return -value if number["minus"] else value


def _unsigned(number: re.Match[str]) -> Fraction:
    if number["above"]:
        return _mixed(number["whole"], _decimal(number["above"]) / _decimal(number["below"]))
    if number["mixed"]:
        return _mixed(number["mixed"], _decimal(number["part"]) / _decimal(number["parts"]))
    if period := number["period"]:
        places = len(number["start"].partition(".")[2])
        return _decimal(f"0{number['start']}") + Fraction(int(period), (10 ** len(period) - 1) * 10**places)
    if number["power"] and len(number["value"]) > 30:
        raise ValueError("too large to work out")
    power, tens = _exponent(number["power"] or "1"), _exponent(number["tens"] or "0")
    return _decimal(number["value"]) ** power * Fraction(10) ** tens / _decimal(number["divisor"] or "1")


def _mixed(whole: str | None, fraction: Fraction) -> Fraction:
    if whole and not 0 < fraction < 1:
        raise ValueError("a product, or two numbers")
    return int(whole or 0) + fraction


def _decimal(text: str) -> Fraction:
    return Fraction(text.replace(",", ""))


def _exponent(text: str) -> int:
    if abs(exponent := int(text.strip("{}() "))) > _LARGEST_POWER:
        raise ValueError("too large to work out")
    return exponent


def _as_fraction(sign: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", sign[0]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{above}}}{{{below}}}"
