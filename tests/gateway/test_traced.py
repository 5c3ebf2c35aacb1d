from functools import reduce
from operator import add

from hypothesis import given
from hypothesis import strategies as st

from otro_client.templates.allowance import within_allowance
from otro_client.templates.traced import own, shadow, traced

OPERATIONS = [
    lambda a, b: [a + b, "A" + a, a * 2, a[1:-1], a[::-1]],
    lambda a, b: [a.strip(), a.lstrip(b), a.rstrip(b), a.join([b, a, b])],
    lambda a, b: [*a.split(), *a.split(None, 1), *a.rsplit(None, 1)],
    lambda a, b: [*a.split(b + " "), *a.rsplit(b + " ", 1)],
    lambda a, b: [a.replace(" ", b), a.replace(b + " ", a, 1)],
]

# The template writes small letters and the tenant capitals, so a character shows where it is from.
pieces = st.text("ab ", max_size=3).map(own) | st.text("AB ", max_size=3)
mixed = st.lists(pieces, max_size=5).map(lambda parts: reduce(add, parts, traced("")))


@given(st.sampled_from(OPERATIONS), mixed, mixed)
def test_operations_give_strs_result_and_keep_each_characters_origin(operation, a, b):
    with within_allowance():
        results = operation(a, b)
    assert results == operation(str.__str__(a), str.__str__(b))
    for result in results:
        for character, shade in zip(result, shadow(result), strict=True):
            assert character == " " or shade == (character if character.islower() else "\0")
