"""Every answer that a table allows is valid, and the usual valid values are allowed."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest

from otro_client.grammars import string_formats
from otro_client.grammars.answers import GrammarError
from otro_protocol import automaton
from tests.data import data_path
from tests.grammars.sampling import accepts, is_valid, table_of, texts

# Python's `re`, which jsonschema uses, has no properties.
NOT_IN_PYTHON = "\\\\p{"


def test_the_official_suite():
    accepted = refused = valid = spelled = 0
    for path in sorted(data_path("json-schema").glob("*.json")):
        for group in json.loads(path.read_text()):
            schema = group["schema"]
            try:
                table_of(schema)
            except GrammarError as error:
                assert error.is_valid, (group["description"], error)  # noqa: PT017
                refused += 1
                continue
            accepted += 1
            for case in group["tests"]:
                if case["valid"]:
                    valid, spelled = valid + 1, spelled + accepts(schema, case["data"])
                else:
                    assert not accepts(schema, case["data"]), (group["description"], case)
            is_standard = isinstance(schema, bool) or "localhost" not in schema.get("$schema", "")
            if is_standard and NOT_IN_PYTHON not in json.dumps(schema):
                validator = jsonschema.Draft202012Validator(schema)
                for text in texts(schema, 4):
                    value = json.loads(text)
                    assert validator.is_valid(value) or is_valid(schema, text), (schema, text)
    print(f"{accepted} schemas accepted and {refused} refused; {spelled} of {valid} values spelled")
    assert accepted == 185
    assert spelled >= 0.8 * valid


def random_schema(rng, depth=0):
    def some(**keywords):
        return {name: value for name, value in keywords.items() if rng.random() < 0.35}

    def inner():
        return random_schema(rng, depth + 1)

    def number():
        return rng.choice([rng.randint(-120, 120), round(rng.uniform(-3, 3), rng.randint(0, 3))])

    def count():
        return rng.randint(0, 4)

    names = rng.sample(["a", "ab", 'q"', "é", "x\ny", "", "a/b"], rng.randint(0, 3))
    scalars = [
        lambda: {
            "type": rng.choice(["null", "boolean", ["string", "null"], ["integer", "string"]])
        },
        lambda: {
            "type": rng.choice(["integer", "number"]),
            **some(minimum=number(), exclusiveMaximum=number(), multipleOf=rng.choice([3, 10])),
            **some(maximum=number(), exclusiveMinimum=number()),
        },
        lambda: {
            "type": "string",
            **some(minLength=count(), maxLength=count() + 2),
            **some(pattern=rng.choice(["^[a-c]+$", "b.?\\d", '^"|\\\\$', "^(x|é){2,3}"])),
        },
        lambda: {"enum": rng.sample([1, 2.5, "a", 'b"', None, True, [1], {"k": []}], 3)},
        lambda: {"$ref": "#/$defs/tree"},
    ]
    nested = [
        lambda: {
            "type": "array",
            "items": inner(),
            **some(minItems=count(), maxItems=count(), prefixItems=[inner()]),
        },
        lambda: {
            "type": "object",
            "properties": {name: inner() for name in names},
            "required": [name for name in names if rng.random() < 0.5],
            **some(additionalProperties=rng.choice([False, inner()]), minProperties=1),
        },
        lambda: {rng.choice(["anyOf", "anyOf", "allOf", "oneOf"]): [inner(), inner()]},
    ]
    return rng.choice(nested if depth == 0 else scalars + nested * (depth < 3))()


TREE = {
    "type": "object",
    "properties": {
        "n": {"type": "integer"},
        "kids": {"items": {"$ref": "#/$defs/tree"}, "type": "array"},
    },
    "required": ["n"],
}


@pytest.mark.parametrize(
    "seeds", [range(80), pytest.param(range(80, 1500), marks=pytest.mark.full)]
)
def test_random_schemas(seeds):
    accepted = 0
    for seed in seeds:
        schema = {**random_schema(random.Random(seed)), "$defs": {"tree": TREE}}
        try:
            written = texts(schema)
        except GrammarError as error:
            assert error.is_valid, (schema, error)  # noqa: PT017
            continue
        accepted += 1
        assert [text for text in written if not is_valid(schema, text)] == [], schema
    assert accepted > len(seeds) / 2


@pytest.mark.parametrize("seed", range(40))
def test_a_range_has_just_its_numbers(seed):
    rng = random.Random(seed)
    low, high = sorted(Decimal(rng.randint(-1100, 1100)).scaleb(-rng.randint(0, 2)) for _ in "ab")
    open_low, open_high = rng.random() < 0.5, rng.random() < 0.5
    schema = {
        "type": "number",
        "exclusiveMinimum" if open_low else "minimum": float(low),
        "exclusiveMaximum" if open_high else "maximum": float(high),
    }
    steps = [Decimal(step) * sign for step in ("0", "0.001", "0.1", "1", "90") for sign in (1, -1)]
    for number in {base + step for base in (low, high, 0, -low) for step in steps}:
        inside = low <= number <= high and (number, True) not in [
            (low, open_low),
            (high, open_high),
        ]
        assert accepts(schema, f"{number + 0:f}".encode()) == inside, (schema, number)


def test_a_limit_holds_for_the_double_that_is_read():
    assert not accepts({"exclusiveMaximum": 1}, b"0." + b"9" * 20)
    assert accepts({"exclusiveMaximum": 1}, 0.999999)
    assert accepts({"maximum": 1.7976931348623157e308, "minimum": -1.7976931348623157e308}, -12.5)
    assert accepts({"type": "integer", "maximum": 2**53 - 1}, 2**53 - 1)
    assert not accepts({"type": "integer", "maximum": 2**53 - 1}, 2**53)
    assert [accepts({"multipleOf": 0.01}, n) for n in (19.99, 19.999)] == [True, False]


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        (r"^\d{3}-\d{2,}$", ["123-45", "123-456"], ["123-4", "x123-45", "١٢٣-45"]),
        ("b+", ["abba", "b"], ["", "a"]),
        ("(^a|b$)", ["ax", "xb"], ["xa", "bx"]),
        (r'^["\\\n]+$', ['"\\\n'], ["a", "\t"]),
        (r"^[^\s\]-]\W?$", ["é", "a!"], [" ", "]", "-", "ab"]),
        (r"^\p{Lu}\u00e9[\x41-C]$", ["ÅéB"], ["åéB", "ÅéD"]),
        (r"^(?<y>a|){2}?x{,}$", ["ax{,}"], ["a"]),
        (ZOD_EMAIL, ["a.b@c.no"], [".a@c.no", "a..b@c.no"]),
    ],
)
def test_patterns(pattern, matching, others):
    schema = {"type": "string", "pattern": pattern}
    assert [text for text in matching + others if accepts(schema, text)] == matching


EXAMPLES = {
    "date": ["2024-02-29", "2023-02-29"],
    "time": ["23:59:01.5+01:00", "24:00:00Z"],
    "date-time": ["2026-12-31T08:00:00Z", "2026-11-31T08:00:00Z"],
    "duration": ["P1DT2H", "P"],
    "email": ["ada.l@example.org", "ada@"],
    "hostname": ["a-b.example.org", "-a"],
    "ipv4": ["10.0.255.1", "10.0.256.1"],
    "ipv6": ["2001:db8::1", "1::2::3"],
    "uri": ["https://example.org:8080/a%20b?c=d#e", "no scheme"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000", "123e4567"],
}


@pytest.mark.parametrize("name", string_formats.PATTERNS)
def test_formats(name):
    schema = {"type": "string", "format": name}
    assert [accepts(schema, text) for text in EXAMPLES[name]] == [True, False]
    assert [text for text in texts(schema, 40) if not is_valid(schema, text)] == []


def test_any_object_may_be_nested_five_deep():
    value = {"a": [{"b": [{"c": "é\n\x00😀", "d": -1.5e-7}]}], "e": None}
    assert accepts({"type": "object"}, value)
    assert accepts({"type": "object"}, json.dumps(value, separators=(",", ":")).encode())
    assert not accepts({"type": "object"}, [])
    assert not accepts({"type": "object"}, rb'{"a": "\ud800"}')


def test_a_long_tuple_in_a_deep_one():
    schema, value = {"const": 1}, 1
    for length in 200, *[9] * 25:
        schema = {
            "type": "array",
            "prefixItems": [{"const": 0}] * length + [schema],
            "items": False,
        }
        value = [0] * length + [value]
    assert accepts(schema, value)


def test_a_union_with_tags_and_a_tree():
    def pet(kind):
        return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}

    pets = {"oneOf": [{"$ref": "#/$defs/cat"}, pet("dog")], "$defs": {"cat": pet("cat")}}
    assert [accepts(pets, {"kind": kind}) for kind in ("cat", "dog", "eel")] == [True, True, False]
    tree = {"n": 0}
    for level in range(5):
        tree = {"n": level, "kids": [tree, {"n": 1}]}
    assert accepts({"$ref": "#/$defs/tree", "$defs": {"tree": TREE}}, tree)


def inside(schema):
    return {"properties": {"a": {"type": "null"}, "notes": {"items": schema, "type": "array"}}}


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels else {"type": "null"}


COSTLY = {"type": "string", "pattern": "^(a|b)*a(a|b){11}$", "maxLength": 12}
NOTES = "#/properties/notes/items"
BOMB = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


@pytest.mark.parametrize(
    ("schema", "code", "words"),
    [
        (inside({"type": "string", "maxLength": 3000}), "schema_too_large", NOTES),
        (inside({"type": "string", "maxLength": 10**9}), "schema_too_large", NOTES),
        (inside({"pattern": "^(a|b)*a(a|b){40}$"}), "schema_too_large", NOTES),
        (inside({"pattern": "((a{999}){999}){999}"}), "schema_too_large", NOTES),
        ({"anyOf": [COSTLY] * 500}, "schema_too_large", "too long to compile"),
        (inside({"prefixItems": [{"const": 1}] * 2000}), "schema_too_large", "prefixItems"),
        (nested(40), "schema_too_large", "/items/items"),
        ({"$ref": "#/$defs/d0", "$defs": BOMB}, "schema_too_large", "#/$defs/d"),
        (inside({"uniqueItems": True}), "unsupported_schema", f"{NOTES} of the schema"),
        (inside({"not": {"type": "null"}}), "unsupported_schema", "'not'"),
        (inside({"pattern": r"(a)\1"}), "unsupported_schema", "\\1"),
        (inside({"oneOf": [{"minimum": 1}, {"maximum": 5}]}), "unsupported_schema", "anyOf"),
        ({"$ref": "https://example.org/a.json"}, "unsupported_schema", "$ref"),
        ({"$ref": "#"}, "unsupported_schema", "no value"),
        (inside({"type": "text"}), "invalid_schema", NOTES),
        (inside({"$ref": "#/$defs/lost"}), "invalid_schema", "leads nowhere"),
        (inside({"pattern": "[z-a]"}), "invalid_schema", "class"),
        (inside({"pattern": "(a"}), "invalid_schema", "')'"),
        (inside({"required": "a"}), "invalid_schema", "'required'"),
        (inside(3), "invalid_schema", "'items'"),
    ],
)
def test_a_refusal_names_the_part(schema, code, words):
    with pytest.raises(GrammarError) as refusal:
        table_of(schema)
    assert (refusal.value.code, refusal.value.param) == (code, "response_format")
    assert words in str(refusal.value)


def test_a_table_is_compiled_once_and_has_a_padded_size():
    table = table_of({"type": "string", "maxLength": 200})
    assert table is table_of({"type": "string", "maxLength": 200})
    assert len(table) in automaton.SIZES
