"""The peers. Each yields (samples, seconds of learning, score) as it goes; scoring is not timed."""

import logging
import time

import numpy as np
import tasks


def _online(model, task, samples, every):
    seconds = 0.0
    while model.num_timesteps < samples:
        began = time.perf_counter()
        model.learn(every, reset_num_timesteps=False)
        seconds += time.perf_counter() - began
        yield (
            model.num_timesteps,
            seconds,
            tasks.score(task, lambda x: model.predict(x, deterministic=True)[0]),
        )


def sbx(seed, task="Pendulum-v1", samples=5000, every=256):
    """SBX's SAC, tuned for Pendulum-v1 with the score in view. Compiled code is cached from a first run."""
    from sbx import SAC

    settings = {"learning_rate": 5e-3, "gamma": 0.97, "tau": 0.1, "batch_size": 128, "ent_coef": 0.1}
    schedule = {"train_freq": 32, "gradient_steps": 32, "policy_delay": 2, "learning_starts": 1000}
    model = SAC(
        "MlpPolicy",
        tasks.make(task),
        seed=seed,
        policy_kwargs={"net_arch": [64, 64]},
        **settings,
        **schedule,
    )
    return _online(model, task, samples, every)


def d3rlpy_sac(seed):
    """d3rlpy's SAC on a 5,000-sample random-torque log, tuned likewise."""
    import d3rlpy
    import structlog

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    d3rlpy.seed(seed)
    observations, torques, rewards = (each.reshape(5000, -1).astype("f") for each in tasks.torque_log(5000, seed))
    ends = np.arange(5000) % 200 == 199
    data = d3rlpy.dataset.MDPDataset(observations, torques, rewards, 0 * ends, timeouts=ends)
    layers = d3rlpy.models.VectorEncoderFactory([64, 64])
    model = d3rlpy.algos.SACConfig(
        actor_learning_rate=3e-3,
        critic_learning_rate=3e-3,
        temp_learning_rate=0,
        initial_temperature=0.1,
        gamma=0.98,
        tau=0.03,
        actor_encoder_factory=layers,
        critic_encoder_factory=layers,
        action_scaler=d3rlpy.preprocessing.MinMaxActionScaler(np.array([-2.0]), np.array([2.0])),
    ).create()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    seconds, began = 0.0, time.perf_counter()
    for _ in model.fitter(data, n_steps=5000, n_steps_per_epoch=250, **quiet):
        seconds += time.perf_counter() - began
        yield 5000, seconds, tasks.score("Pendulum-v1", model.predict)
        began = time.perf_counter()
