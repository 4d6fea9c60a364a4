"""The public names."""

from neuralq.control.trials import evaluate
from neuralq.data.readers.logs import read_log
from neuralq.data.recording import Recording
from neuralq.errors import InputError, Rejected
from neuralq.exports.c import export_c
from neuralq.exports.onnx import export_onnx
from neuralq.exports.python_control import to_control
from neuralq.losses.filter import ResolventFilter
from neuralq.losses.objectives import BellmanLoss, GalerkinLoss
from neuralq.losses.programs import BellGalerkinLoss, BellLPLoss
from neuralq.memory.history import History
from neuralq.pipeline.campaign import Rounds
from neuralq.pipeline.fit import assess, fit, fit_many
from neuralq.pipeline.result import Result
from neuralq.pipeline.rounds import fit_in_rounds
from neuralq.plants.excitation import Pulses, RandomSteps, Sinusoids
from neuralq.plants.gym import Gym
from neuralq.plants.plant import Plant
from neuralq.plants.simulation import simulate
from neuralq.problem.problem import Problem
from neuralq.qfunctions.base import QFunction
from neuralq.qfunctions.bases import RBF, Formulas, Indicators, Polynomial
from neuralq.qfunctions.linear import LinearQ
from neuralq.qfunctions.mlp import MLP
from neuralq.reporting.page import write_report
from neuralq.runs.checkpoint import load, load_surrogate, save
from neuralq.runs.monitors import ProgressBar, TensorBoard
from neuralq.solvers.datasets import WindowDataset, minibatches
from neuralq.solvers.minibatch import Minibatch
from neuralq.solvers.newton import Newton
from neuralq.solvers.online import Online, OnlineLearner
from neuralq.surrogates.surrogate import Surrogate

__all__ = [
    "MLP",
    "RBF",
    "BellGalerkinLoss",
    "BellLPLoss",
    "BellmanLoss",
    "Formulas",
    "GalerkinLoss",
    "Gym",
    "History",
    "Indicators",
    "InputError",
    "LinearQ",
    "Minibatch",
    "Newton",
    "Online",
    "OnlineLearner",
    "Plant",
    "Polynomial",
    "Problem",
    "ProgressBar",
    "Pulses",
    "QFunction",
    "RandomSteps",
    "Recording",
    "Rejected",
    "ResolventFilter",
    "Result",
    "Rounds",
    "Sinusoids",
    "Surrogate",
    "TensorBoard",
    "WindowDataset",
    "assess",
    "evaluate",
    "export_c",
    "export_onnx",
    "fit",
    "fit_in_rounds",
    "fit_many",
    "load",
    "load_surrogate",
    "minibatches",
    "read_log",
    "save",
    "simulate",
    "to_control",
    "write_report",
]
