"""Expressions and templates mean what they mean to Jinja, which is the oracle here."""

import jinja2
import pytest
from jinja2 import meta

from torch_webgpu_ops.errors import ManifestError
from torch_webgpu_ops.planner.templates.expression import Expression, ExpressionError, Scope
from torch_webgpu_ops.planner.templates.limits import start_meter
from torch_webgpu_ops.planner.templates.rendering import Templates
from torch_webgpu_ops.planner.templates.source import Source

VALUES = {"n": 7, "sizes": [3, 1, 2], "table": {"a": 1, "b": 0}, "pair": lambda x, y=0: [x, y]}
EXPRESSIONS = """
    -n + +2 * 3 - n // 2 + n % 4 + 2 ** 3 + n / 2
    [n == 7, n != 7, n < 7, n <= 7, n > 7, n >= 7, 1 < n < 5, 1 < n < 9, n in sizes, n not in sizes]
    [0 or n, n or absent, n and 0, 0 and absent, not n, n if table.b else sizes, n if n else absent]
    [sizes[-1], sizes[1:], sizes[::-1], sizes[:2], sizes.0, table["a"], (n, 1), {"k": n, n: none}]
    ["x" ~ n ~ true, "%d." % n, sizes + [n], sizes * 2, table.get("c", n), sizes.index(2)]
    [pair(1), pair(1, y=n), pair(*sizes[:2]), pair(**{"x": n})]
    [sizes | sort(reverse=true), sizes | map("string") | join("-"), sizes | select("odd") | sum]
    [absent | default(n), (n if false) | default(0), absent is defined, n is divisibleby 7, n is not even]
""".strip().splitlines()


@pytest.fixture(autouse=True)
def fresh_meter(tmp_path):
    start_meter(tmp_path, is_trusted=False)


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_an_expression_has_the_value_that_jinja_gives(text):
    expected = jinja2.Environment().compile_expression(text)(VALUES)
    assert repr(Expression(text)(Scope({}, None, VALUES))) == repr(expected)


@pytest.mark.parametrize("text", ["absent + 1", "n if false", "n // 0", "pair(absent)", "n.real", "sizes[9]"])
def test_an_expression_without_a_value_is_quoted_in_the_error(text):
    with pytest.raises(ExpressionError) as caught:
        Expression(text)(Scope({}, None, VALUES))
    assert str(caught.value).startswith(f"`{text}`: ")


@pytest.mark.parametrize(
    "text",
    [
        "{% set a = a + b %}{% set c, d = e %}{{ a }}{{ c }}{{ d }}",
        "{% if a %}{% set b = 1 %}{% else %}{{ c }}{% endif %}{{ b }}",
        "{% for a, b in c if a %}{% set d = b %}{{ d }}{% else %}{{ b }}{% endfor %}{{ d }}",
        "{% macro m(a, b=c) %}{{ a }}{{ b }}{{ d }}{% endmacro %}{{ m(a) }}",
        "{% from 'f' import a as b %}{% import 'g' as c %}{{ a }}{{ b }}{{ c }}{% set d.x = 1 %}",
        "{% for a in b %}{% block inner %}{{ a }}{% endblock %}{% endfor %}",
        "{% call(a) m(b) %}{{ a }}{% endcall %}{% set c %}{{ d }}{% endset %}{{ c }}",
    ],
)
def test_a_template_reads_the_names_that_jinja_finds_undeclared(text):
    assert Source("t", text).read == meta.find_undeclared_variables(jinja2.Environment().parse(text))


def test_a_fault_that_only_compiling_finds_is_reported_when_a_users_template_loads(tmp_path):
    (tmp_path / "t.jinja").write_text("\n{% for loop in [] %}{% endfor %}")
    with pytest.raises(ManifestError, match=r"t\.jinja, line 2: "):
        Templates(tmp_path).load("t.jinja")
