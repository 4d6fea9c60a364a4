"""Solvers. Each algorithm in the paper pairs a loss with a solver:

SDQ (19)-(21)          "bellman"        Online(gain="scalar")
SDQ(β) (29)-(30)       "bellman"        Online(gain="scalar"), with beta
Newton-Raphson SDQ(β)  "bellman"        Online(), with beta
Bell-LP (35)           "bell-lp"        Minibatch, Newton or Online
Q-learning (39)        "galerkin"       Minibatch, Newton or Online
Bell-Galerkin (40)     "bell-galerkin"  Minibatch, Newton or Online
"""
