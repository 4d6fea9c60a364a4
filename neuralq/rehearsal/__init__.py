"""Learning on the surrogate: as a recording for any solver, by looking ahead, or on a grid."""
