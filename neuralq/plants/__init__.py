"""Sources of data: dynamics, excitation, simulation and Gymnasium. Learners never see dynamics."""
