"""The numerals of the numbers that a schema allows."""

from collections.abc import Iterable
from decimal import Decimal
from math import lcm

from otro_client.grammars.errors import BeyondAutomataError
from otro_client.grammars.languages import NOTHING, Language, Machine, choice, sequence
from otro_client.grammars.machines import both, determinised, without
from otro_client.grammars.terminals import terminal

MAX_DIVISOR = 1000
# A double tells decimals of this many digits apart. With more, 0.99…9 would be read as 1.
_EXACT_DIGITS = 15
# Schemas of typed languages carry their type's limits, such as 1.8e308. No answer goes beyond this.
_LARGEST = Decimal(10) ** 24
_MAX_PLACES = 40
_WHOLE = "(?:0|[1-9][0-9]*)"

# A limit, and whether it is itself excluded.
Bound = tuple[Decimal, bool]


def numerals(
    lower: Iterable[Bound], upper: Iterable[Bound], divisors: Iterable[Decimal], whole: bool
) -> Language:
    least = max(lower, default=None)
    most = min(upper, default=None, key=lambda bound: (bound[0], not bound[1]))
    modulus, places = _multiples(divisors, whole)
    if not (least or most) and modulus == 1 and places is None:
        return terminal(rf"-?{_WHOLE}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?")
    for value, excluded in filter(None, (least, most)):
        if excluded and value:
            exact = max(_EXACT_DIGITS - len(str(abs(int(value)))), 0)
            places = exact if places is None else min(places, exact)
    fraction = "" if places == 0 else rf"(?:\.[0-9]{{1,{places or ''}}})?"
    magnitudes = terminal(_WHOLE + fraction)
    if modulus > 1:
        magnitudes = both(magnitudes, _divisible(modulus))
    negative = _between(without(magnitudes, terminal("[0.]+")), _negated(most), _negated(least))
    return determinised(choice(_between(magnitudes, least, most), sequence("-", negative)))


def _multiples(divisors: Iterable[Decimal], whole: bool) -> tuple[int, int | None]:
    """What a number must be divisible by, and the most decimal places that it may have."""
    modulus, places = 1, [0] if whole else []
    for divisor in divisors:
        _, digits, exponent = divisor.normalize().as_tuple()
        if digits == (1,) and -_MAX_PLACES <= int(exponent) < 0:
            places.append(-int(exponent))
        elif divisor % 1 == 0 if divisor <= MAX_DIVISOR else False:
            modulus = lcm(modulus, int(divisor))
            places.append(0)
        else:
            modulus = MAX_DIVISOR + 1
        if modulus > MAX_DIVISOR:
            raise BeyondAutomataError(
                f"has a 'multipleOf' that is neither 0.1, 0.01 and so on, nor a whole number up "
                f"to {MAX_DIVISOR:,}"
            )
    return modulus, min(places, default=None)


def _divisible(modulus: int) -> Machine:
    rows = (
        tuple((1 << ord("0") + digit, (10 * rest + digit) % modulus) for digit in range(10))
        for rest in range(modulus)
    )
    return Machine(tuple(rows), frozenset([0]))


def _negated(bound: Bound | None) -> Bound | None:
    return bound and (bound[0].copy_negate(), bound[1])


def _between(magnitudes: Language, least: Bound | None, most: Bound | None) -> Language:
    if most and most[0] < 0:
        return NOTHING
    if least and least[0] >= 0:
        magnitudes = both(magnitudes, _above(*least))
    if most:
        limit = most if most[0] <= _LARGEST else (_LARGEST, False)
        magnitudes = without(magnitudes, _above(limit[0], not limit[1]))
    return magnitudes


def _above(limit: Decimal, excluded: bool) -> Language:
    """Of well-formed numerals without a sign, those from `limit` upwards."""
    if limit > _LARGEST or -int(limit.as_tuple().exponent) > _MAX_PLACES:
        raise BeyondAutomataError("has a limit with too many digits")
    whole, _, fraction = f"{limit.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    rest = r"(?:\.[0-9]+)?"
    options = [rf"[0-9]{{{len(whole) + 1},}}{rest}"]
    for place, digit in enumerate(whole):
        if digit != "9":
            later = len(whole) - place - 1
            options.append(rf"{whole[:place]}[{int(digit) + 1}-9][0-9]{{{later}}}{rest}")
    for place, digit in enumerate(fraction):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:place]}[{int(digit) + 1}-9][0-9]*")
    if excluded:
        options.append(rf"{whole}\.{fraction}0*[1-9][0-9]*")
    else:
        options.append(rf"{whole}\.{fraction}[0-9]*" if fraction else whole + rest)
    return terminal("|".join(options))
