import numpy as np

from bayesimp.factors.rows import ChainColumns, RowView
from bayesimp.formula.expression import Expr


def build_product(first, second):
    return Expr("multiply", (Expr("column", state=(first,)), Expr("column", state=(second,))))


def test_chain_columns_follow_a_varying_column_and_leave_their_source_unchanged():
    source = {"x": np.array([1.0, 2.0, 3.0]), "z": np.array([4.0, 5.0, 6.0])}
    columns = ChainColumns(source, varying_names=["x"])
    for value in (3.0, 10.0):
        columns["x"][2] = value
        rows = RowView(columns, np.array([2, 0]))
        assert rows.evaluate_term(build_product("z", "z")).tolist() == [36, 16]
        assert rows.evaluate_term(build_product("x", "z")).tolist() == [6 * value, 4]
    assert source["x"].tolist() == [1, 2, 3]
