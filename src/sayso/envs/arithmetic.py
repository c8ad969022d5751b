"""A calculator for a model to call. It reads the expression as data, and never runs it."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

_OPERATORS: dict[type[ast.AST], Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
_ARITHMETIC = re.compile(r"[0-9.+\-*/() ]{1,200}")
_UNREADABLE = "write at most 200 characters of numbers, + - * / and brackets"


def calculator(expression: str) -> str:
    """Work out arithmetic.

    Args:
        expression: Numbers with + - * / and brackets.
    """
    if not _ARITHMETIC.fullmatch(expression := str(expression).strip()):
        raise ValueError(_UNREADABLE)
    try:
        value = _value(ast.parse(expression, mode="eval").body)
    except SyntaxError:
        raise ValueError(_UNREADABLE) from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.15g}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError(_UNREADABLE)
