import pytest

from onnxcl.graph.dims import Expr, Guard, Symbol, divide, larger, size_symbol, smaller
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.evaluator import evaluator
from onnxcl.graph.primitives import Spec
from onnxcl.plan.signature import Signature


def test_sizes_have_the_values_that_python_gives_them():
    def sizes(n, m, divide, smaller, larger):
        return [-7, 3 - n, n * n * m - 2 * m, *divide(5 - n * 3, m + 1), -2 * divide(n, 3)[1], smaller(n, larger(m, 4))]

    compute = evaluator(sizes(size_symbol("n", 5), size_symbol("m", 6), divide, smaller, larger))
    for n, m in [(1, 1), (9, 2), (4, 70), (2**40, 3)]:
        assert compute({"n": n, "m": m}) == sizes(n, m, divmod, min, max)


def test_no_text_of_a_size_is_run():
    name = "'] + 1 / 0 #\n"
    assert evaluator([size_symbol(name, 2) + 1])({name: 4}) == [5]
    for bad in ("1 / 0", Expr({(Symbol("n", 1, 9),): "1 / 0"})):
        with pytest.raises(TypeError):
            evaluator([bad])


def test_a_guard_protects_the_division_in_a_later_one():
    n = size_symbol("n", 5)
    signature = Signature({"x": Spec((n,), FLOAT32)}, {}, (Guard(n - 2, ">="), Guard(divide(12, n - 1)[1], "==")))
    assert [n for n in range(1, 9) if signature.match({"x": Spec((n,), FLOAT32)}, {})] == [2, 3, 4, 5, 7]
