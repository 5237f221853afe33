"""A figure that a notebook shows once."""

from typing import Any

from matplotlib import pyplot
from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A notebook shows a cell's last value and then every open figure, which would be twice."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        if "inline" in pyplot.get_backend():
            pyplot.close(self)
        return {}
