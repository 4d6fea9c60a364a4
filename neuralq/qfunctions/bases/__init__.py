"""Linear bases: functions of the state on which J, E, F and S are linear."""

from neuralq.qfunctions.bases.basis import Basis, require_size
from neuralq.qfunctions.bases.indicators import Indicators
from neuralq.qfunctions.bases.own import Custom, Formulas
from neuralq.qfunctions.bases.polynomial import Polynomial
from neuralq.qfunctions.bases.rbf import RBF

__all__ = ["RBF", "Basis", "Custom", "Formulas", "Indicators", "Polynomial", "require_size"]
