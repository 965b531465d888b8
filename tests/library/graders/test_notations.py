"""A notation is read rightly or not at all, never as another number."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.library.graders.test_builtin import score

# math-verify sets alarms, which would cancel the one that limits a test's time.
pytestmark = pytest.mark.timeout(method="thread")

# Each notation, its value in plain digits, and other numbers that a careless reader finds in it.
READ = [
    (r"2.7 \times 10^{21}", 27 * 10**20, [21, 2.7]),
    ("2.7e21", 27 * 10**20, [21, 2.7]),
    ("6E+04", 60000, [6, 4]),
    ("8.1e-12", "0.0000000000081", [0, -12, "0.0000000000082"]),
    (r"-4.2\cdot10^{-27}\ \mathrm{kg\,m\,s^{-1}}", f"-0.{'0' * 26}42", [0, -1, f"-0.{'0' * 26}43"]),
    ("3.5 x 10^8", 350000000, [8, 3.5]),
    ("3.5 \N{MULTIPLICATION SIGN} 10⁻³", "0.0035", [10, 3.5, -3]),
    ("4*10**(-2)", "0.04", [-2, 4]),
    ("10^{-7}", "0.0000001", [0, -7, 10]),
    ("2^{10}", 1024, [2, 10]),
    ("-3^2", -9, [2, 9]),
    (r"12,\!345,\! 678", 12345678, [678, 12]),
    (r"\$7{,}250", 7250, [250, 7]),
    (r"7\,250", 7250, [250, 7]),
    (r"\frac38", "0.375", [38, 8, 3]),
    (r"-\dfrac{7}{ 8 }", "-0.875", [8, "0.875"]),
    (r"\frac{1,000}{-8}", -125, [-8, 125]),
    (r"\frac7{16}", "0.4375", [16]),
    (r"2\frac{3}{4}", "2.75", ["5.75", "1.5", "0.75"]),
    ("2¾", "2.75", [2]),
    ("-7./4", "-1.75", [4]),
    (r"0.1\overline{6}", "1/6", [6, "0.1", "0.16"]),
    (r"\mathbf{\frac{3}{8}}", "0.375", [8]),
    (r"\text{-12}", -12, [12]),
    ("\N{EN DASH}12", -12, [12]),
    (r"72^\circ", 72, []),
    (r"$72^{\circ}$", 72, []),
    (r"48 \text{ cm}^2", 48, [2]),
    ("48 m²", 48, [2]),
    ("2.5 million", 2500000, [2.5]),
    ("042", 42, []),
]
# Formulas and doubtful spellings, with the numbers that they are not.
PIECES = [
    (r"2\sqrt{3}", [2, 3]),
    (r"5\sqrt2", [5, 2]),
    ("sqrt(7)", [7]),
    ("√7", [7]),
    (r"3\pi", [3]),
    ("3 pi", [3]),
    (r"\frac{\pi}{4}", [4]),
    (r"\frac{4}{x}", [4]),
    (r"\frac{1}{\frac{2}{3}}", [3, "2/3"]),
    (r"\pi/4", [4]),
    ("x^2 + 1", [1, 2]),
    ("x-3", [3, -3]),
    ("4 + 7i", [4, 7]),
    (r"6-\pi", [6]),
    ("e^{-2}", [2, -2]),
    ("9^{1/2}", [9, 2, 0.5]),
    ("2^3^2", [2, 8, 9]),
    (r"\log 8", [8]),
    (r"\sin(30)", [30]),
    (r"3 \pm 2", [3, 2]),
    ("(3, 4)", [3, 4]),
    (r"(7, \infty)", [7]),
    (r"k \geq 7", [7]),
    ("3:4", [3, 4]),
    ("7k", [7]),
    ("12,5", [12, 5]),
    ("0,125", [125]),
    ("1.200.000", [0, 1.2]),
    ("1,00,000", [0]),
    ("1 200", [200, 1]),
]


def replies(notation):
    return [notation, f"So \\boxed{{{notation}}}", f"The answer is {notation}."]


@pytest.mark.parametrize("grader", ["numeric", "math"])
@pytest.mark.parametrize(("notation", "value", "others"), READ, ids=[row[0] for row in READ])
def test_a_notation_has_its_value_in_a_task_and_in_a_reply(grader, notation, value, others):
    assert score(grader, {"answer": notation}, f"\\boxed{{{value}}}")
    assert [other for other in others if score(grader, {"answer": notation}, f"\\boxed{{{other}}}")] == []
    for reply in replies(notation):
        assert score(grader, {"answer": value}, reply), reply
        assert [other for other in others if score(grader, {"answer": other}, reply)] == [], reply


@pytest.mark.parametrize("grader", ["numeric", "math"])
@pytest.mark.parametrize(("formula", "others"), PIECES, ids=[row[0] for row in PIECES])
def test_a_piece_of_a_reply_s_formula_is_not_its_answer(grader, formula, others):
    for reply in replies(formula):
        assert [other for other in others if score(grader, {"answer": other}, reply)] == [], reply


@pytest.mark.parametrize("formula", [row[0] for row in PIECES] + ["2 n", "31_4"])
def test_numeric_refuses_a_task_whose_answer_is_a_formula(formula):
    with pytest.raises(ValueError, match=r"not one number.*`math`"):
        score("numeric", {"answer": formula}, "1")


@pytest.mark.parametrize(
    "reply",
    [
        "9 * 2 = **18**",
        "**Answer:** 18 eggs/day",
        "Answer - 18",
        "In all:\n- 18",
        "She is an 18-year-old",
        "It costs $18/hour!",
        "That makes 18!",
        "the 18th",
        "18kg",
        "x_1 = 18 (as expected)",
        r"\[ x = 18 \, \text{m/s}^2 \]",
        "答案是18。",
        {"steps": [1, 2], "answer": 18},
    ],
    ids=str,
)
def test_numeric_still_finds_a_number_among_words(reply):
    assert score("numeric", {"answer": 18}, reply)


@given(st.integers(1, 999), st.integers(-40, 40), st.sampled_from(["{}e{}", r"{} \times 10^{{{}}}", "{}*10^{}"]))
def test_numeric_tells_a_number_of_any_size_from_its_neighbours(digits, power, notation):
    answer = {"answer": str(digits * Fraction(10) ** power)}
    assert score("numeric", answer, notation.format(digits, power))
    for wrong in ("0", notation.format(digits + 1, power), notation.format(digits, power - 1)):
        assert not score("numeric", answer, wrong)


def test_a_tolerance_that_is_set_keeps_its_meaning():
    assert score("numeric", {"answer": 8.1e-12}, "0", tolerance=1e-6)
    assert score("numeric", {"answer": 8.1e-12}, "8.15e-12", relative_tolerance=0.01)
    assert not score("numeric", {"answer": 8.1e-12}, "0", relative_tolerance=0.01)
    assert score("numeric", {"answer": 2000}, "2000.000001")
    assert not score("numeric", {"answer": 2000}, "2000.000002")


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        (r"\frac{1}{3}", "0.333333", True),
        ("0.5", r"50\%", True),
        ("50", r"50\%", True),
        ("$2e-1$", "-1 + 2e", True),
        ("2e - 1", "2e-1", True),
        ("2e-1", "2e - 1", False),
        ("2e^{3}", r"2 \cdot e^3", True),
        ("31_4", "31_{4}", True),
        ("31_4", "31_5", False),
        ("31", "31_4", False),
        ("MC=MR", "MC=MR", True),
        ("3 pq", "3", False),
        ("x = 5e-9", r"5 \times 10^{-9}", True),
        ("x = 5e-9", "x = 0", False),
        ("(1e-9, 2)", "(0, 2)", False),
        (r"\frac{1}{40!}", r"\frac{1}{41!}", False),
        (r"\pi \times 10^{-20}", r"\pi \times 10^{-21}", False),
        ("0", r"\sqrt{8} - 2\sqrt{2}", True),
        ("0", r"\ln 6 - \ln 2 - \ln 3", True),
        ("1", "1e999999999", False),
        ("1", "9" * 5000, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_math_tells_formulas_and_small_numbers_apart(answer, reply, right):
    assert score("math", {"answer": answer}, f"\\boxed{{{reply}}}") is right
