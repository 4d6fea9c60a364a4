from neuralq.data.history import History
from neuralq.data.logs import read_log
from neuralq.data.recording import Recording
from neuralq.errors import InputError, Rejected
from neuralq.learning.fit import fit, fit_many
from neuralq.learning.online import OnlineLearner
from neuralq.learning.settings import Minibatch, Newton, Online
from neuralq.plants.excitation import Pulses, RandomSteps, Sinusoids
from neuralq.plants.simulation import simulate
from neuralq.problem.problem import Problem
from neuralq.qfunctions.bases import RBF, Formulas, Indicators, Polynomial
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
