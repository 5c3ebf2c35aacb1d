"""A Jinja environment that renders as transformers does, within limits, and traces its output."""

import json
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from string import Formatter
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

from otro_client.templates.allowance import MAX_INTEGER_BITS, accounted, printed_size, spend
from otro_client.templates.traced import Safe, Traced, own, shadow, traced

# One call of any of these can take time or memory out of all proportion to its arguments.
_UNBOUNDED_FILTERS = "batch center pprint round slice striptags sum urlize wordwrap".split()  # noqa: SIM905
_UNBOUNDED_METHODS = frozenset(
    "center encode expandtabs format_map ljust rjust to_bytes translate zfill".split()  # noqa: SIM905
)
_PLAIN_PERCENT_FIELD = re.compile(r"%(?:%|[-#0 +]?\d{0,2}(?:\.\d{1,2})?[a-zA-Z])")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])
    concat = staticmethod(own("").join)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_Generation, loopcontrols],
            optimized=False,
        )
        filters: dict[str, Callable[..., Any]] = {
            **self.filters,
            "format": _format,
            "indent": _indent,
            "join": _join,
            "replace": _replace,
            "safe": _safe,
            "tojson": _tojson,
        }
        self.filters = {
            name: _accounting(function)
            for name, function in filters.items()
            if name not in _UNBOUNDED_FILTERS
        }
        self.filters.update({hook.__name__: hook for hook in (_own, _made, _write, _each, _concat)})
        del self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )

    def load(self, source: str) -> jinja2.Template:
        tree = _Instrument().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def getattr(self, obj: Any, attribute: str) -> Any:
        return super().getattr(traced(obj) if type(obj) is str else obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, str) and isinstance(argument, str):
            return self.getattr(obj, argument)
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if attr in _UNBOUNDED_METHODS or isinstance(obj, Markup):
            return False
        return super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None or value.__name__ != "format":
            return None
        return lambda *args, **kwargs: _brace_format(value.__self__, args, kwargs)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return accounted(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            return _percent_format(left, right if isinstance(right, tuple) else (right,))
        if operator == "*":
            for sequence, count in (left, right), (right, left):
                if isinstance(sequence, str | list | tuple) and isinstance(count, int):
                    spend(printed_size(sequence) * count)
        if operator == "**" and abs(right) > MAX_INTEGER_BITS:
            raise SecurityError("it makes too large a number")
        return accounted(super().call_binop(context, operator, left, right))


class _Instrument(NodeTransformer):
    """Routes literals, loops, containers, `~` and output through the hooks below."""

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return _through(_own, node) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return _through(_own, nodes.Const(node.data, lineno=node.lineno))

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        self.generic_visit(node)
        return _through(_concat, nodes.List(node.nodes, lineno=node.lineno))

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        node.nodes = [_through(_write, self.visit(child)) for child in node.nodes]
        return node

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        node.iter = _through(_each, node.iter)
        return node

    def visit_List(self, node: nodes.List | nodes.Dict | nodes.Tuple) -> nodes.Expr:
        self.generic_visit(node)
        is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
        return node if is_target else _through(_made, node)

    visit_Dict = visit_Tuple = visit_List

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Expr:
        self.generic_visit(node)
        return _through(_made, node) if isinstance(node.arg, nodes.Slice) else node


def _through(hook: Callable[..., Any], node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, hook.__name__, [], [], None, None, lineno=node.lineno)


# The hooks take the context, so that Jinja never evaluates them while compiling.
@jinja2.pass_context
def _own(_: Context, literal: str) -> str:
    return own(literal)


@jinja2.pass_context
def _made(_: Context, value: object) -> object:
    return accounted(value)


@jinja2.pass_context
def _write(_: Context, value: object) -> str:
    text = str(value)
    spend(8 + len(text))
    return text


@jinja2.pass_context
def _each(_: Context, items: Iterable[object]) -> Iterable[object]:
    for item in items:
        spend(8)
        yield item


@jinja2.pass_context
def _concat(_: Context, values: list[object]) -> str:
    return _join(values)


def _accounting(function: Callable[..., Any]) -> Callable[..., Any]:
    passes = getattr(function, "jinja_pass_arg", None)

    @jinja2.pass_context
    def run(context: Context, /, *args: Any, **kwargs: Any) -> Any:
        if passes:
            first = {"context": context, "eval_context": context.eval_ctx}
            args = (first.get(passes.name, context.environment), *args)
        return accounted(function(*args, **kwargs))

    return run


def _join(values: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    if attribute is not None:
        values = (value[attribute] for value in values)
    return traced(str(d)).join(accounted(str(value)) for value in values)


def _replace(text: object, old: object, new: object, count: int | None = None) -> str:
    return traced(str(text)).replace(str(old), str(new), -1 if count is None else count)


def _safe(value: object) -> object:
    """Nothing is escaped on output. Jinja's own `Markup` only escapes what is added to it."""
    return Safe(text := str(value), shadow(text))


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    spend((1 + len(text.splitlines())) * (len(width) if isinstance(width, str) else width))
    return jinja2.filters.do_indent(text, width, first, blank)


def _format(pattern: object, *args: object) -> str:
    return _percent_format(str(pattern), args)


def _percent_format(pattern: str, args: tuple[object, ...]) -> str:
    if "%" in _PLAIN_PERCENT_FIELD.sub("", pattern):
        raise SecurityError("it uses a format with a named, computed or wide field")
    spend(len(pattern) + printed_size(args) + 400 * pattern.count("%"))
    text = str.__mod__(pattern, args)
    if set(_PLAIN_PERCENT_FIELD.findall(pattern)) <= {"%s"} and shadow(pattern) == pattern:
        return Traced(text, str.__mod__(pattern, tuple(shadow(str(arg)) for arg in args)))
    return text


def _brace_format(pattern: str, args: tuple[object, ...], kwargs: dict[str, object]) -> str:
    fields = [field[1:] for field in Formatter().parse(pattern) if field[1] is not None]
    if any(re.search(r"[.\[]", name or "") for name, _, _ in fields):
        raise SecurityError("it uses a format that looks inside its arguments")
    if any(re.search(r"\{|\d{3}", spec or "") for _, spec, _ in fields):
        raise SecurityError("it uses a format with a computed or wide field")
    spend(len(pattern) + len(fields) * (400 + printed_size([args, kwargs])))
    text = str.format(pattern, *args, **kwargs)
    if any(spec or conversion for _, spec, conversion in fields) or shadow(pattern) != pattern:
        return text
    shadows = {name: shadow(str(value)) for name, value in kwargs.items()}
    return Traced(text, str.format(pattern, *(shadow(str(arg)) for arg in args), **shadows))


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if printed_size(separators) + (indent if isinstance(indent, int) else len(indent or "")) > 64:
        raise SecurityError("it asks for too wide an indent or separator")
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return "".join(map(accounted, encoder.iterencode(value)))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    spend(256 * len(pattern))
    return datetime.now().strftime(pattern)


class _Namespace(Namespace):
    """Prints without its attributes, whose size nothing bounds."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)
