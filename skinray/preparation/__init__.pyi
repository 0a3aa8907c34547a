from .messages import format_truncated_list as format_truncated_list
from .pipeline import prepare as prepare
from .records import ColumnOptions as ColumnOptions
from .splits import Fold as Fold
