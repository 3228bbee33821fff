"""A result's rows as a pandas DataFrame, whose column types follow from the rows' fields."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

from gradsight.app.errors import UserError
from gradsight.app.runs.rows import ImageRow

if TYPE_CHECKING:
    from pandas import DataFrame

#: Each of these can hold a missing value, so that an index with gaps does not become a float.
_COLUMN_TYPES = {bool: "boolean", int: "Int64", float: "float64", str: "string"}


class ResultWithRows:
    """A result with one or more rows for each image."""

    if TYPE_CHECKING:

        @property
        def rows(self) -> Sequence[ImageRow]: ...

    def to_pandas(self) -> "DataFrame":
        """Give the rows, with the columns of `results.csv`.

        A column has its type even if every value is missing. Lists, boxes and `details` are
        Python lists and dicts.

        Example::

            scores = evaluate("photos", model).to_pandas()
            scores.groupby(["method", "truth_label"]).score.mean()
        """
        try:
            import pandas as pd
        except ImportError:
            raise UserError("to_pandas needs an extra: pip install 'gradsight[pandas]'.") from None
        kind = type(self.rows[0])
        records = [row.model_dump(mode="json") for row in self.rows]
        columns = {}
        has_inputs = any(row.input_values for row in self.rows)
        for name in kind.columns() + (kind.input_columns() if has_inputs else []):
            annotation = _without_none(kind.model_fields[name].annotation)
            if get_origin(annotation) is Literal:
                column_type: Any = pd.CategoricalDtype(list(get_args(annotation)))
            else:
                column_type = _COLUMN_TYPES.get(annotation, object)
            columns[name] = pd.Series([record.get(name) for record in records], dtype=column_type)
        return pd.DataFrame(columns)


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    first, *others = (member for member in get_args(annotation) if member is not NoneType)
    return annotation if others else first
