import pytest

from sayso.envs import calculator


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("123 * 456", "56088"),
        (" -(2 + 3) * 4 - 1", "-21"),
        ("0.1 + 0.2", "0.3"),
        ("6 / 4", "1.5"),
        ("99999999999999999999 + 2", "100000000000000000001"),
        (7, "7"),
    ],
)
def test_the_result_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression", ["", "2 +", "len('a')", "9 ** 9 ** 9", "7 // 2", "(1)(2)", "()", "...", "1+" * 100 + "1"]
)
def test_anything_but_short_arithmetic_is_refused(expression):
    with pytest.raises(ValueError, match="at most 200 characters of numbers"):
        calculator(expression)


def test_division_by_zero_is_named():
    with pytest.raises(ValueError, match="division by zero"):
        calculator("1 / (2 - 2)")
