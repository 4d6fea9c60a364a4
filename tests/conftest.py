import numpy as np
import pytest
import torch
from hypothesis import settings
from problems import IV_B, IV_B_PROBLEM, PROBE

import neuralq as nq

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smooth_log():
    """The paper's example IV-B under a smooth input."""
    return nq.simulate(IV_B, PROBE, duration=100, period=0.01, start=[0, 0])


@pytest.fixture(scope="session")
def smooth_q(smooth_log):
    return nq.fit(IV_B_PROBLEM, smooth_log).q


@pytest.fixture
def rng():
    return np.random.default_rng(0)
