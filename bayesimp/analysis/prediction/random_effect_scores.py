"""Random effects as columns of standard normal scores, which are imputed like other columns."""

from bayesimp.data.table import Table
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import RowData
from bayesimp.factors.terms.random_effect import RandomEffectTerm
from bayesimp.families.parameters import Parameter
from bayesimp.families.priors import Prior
from bayesimp.formula.expression import make_column
from bayesimp.numerics import triangular
from bayesimp.numerics.namespace import Array
from bayesimp.planning.records import Conditional, Effects, Response

# The intercept and sigma of a score's conditional.
SCORE_PARAMETERS = (0.0, 1.0)


def get_score_names(response: str, record: Effects) -> list[str]:
    return [f"score({response}, {record.first_parameter + k})" for k in range(len(record.terms))]


def build_score_conditional(name: str, group: str) -> Conditional:
    response = Response(
        name, name, "gaussian", "an effect", make_column(name), inverse=make_column(name)
    )
    parameters = tuple(
        Parameter(f"{name}~{row}", Prior.from_arguments("Fixed", value=value), False, value)
        for row, value in zip(("Intercept", "sigma"), SCORE_PARAMETERS, strict=True)
    )
    return Conditional(
        "covariate", name, response, True, (), (), None, 1, parameters, 1, group, 1, 0, 0, ()
    )


class ScoreColumnEffect(RandomEffectTerm):
    """Effects that are read from the rows, and not from the state."""

    def __init__(self, factor: Factor, record: Effects, table: Table) -> None:
        super().__init__(record, table, 0, factor.conditional.predictor_count)
        self.names = get_score_names(factor.name, record)
        self.centered_terms = []

    def compute_row_effects(self, state: Array, parameters: Array, rows: RowData) -> list[Array]:
        scores = [rows.evaluate_term(make_column(name)) for name in self.names]
        return triangular.multiply_vector(self.compute_cholesky(parameters), scores)


def bind_score_columns(factor: Factor, table: Table) -> list[str]:
    """Make `factor` read its random effects from score columns, and return their names."""
    effects = [ScoreColumnEffect(factor, record, table) for record in factor.conditional.effects]
    names = [name for effect in effects for name in effect.names]
    factor.set_effects(effects)
    factor.parents = factor.parents.union(names)
    return names
