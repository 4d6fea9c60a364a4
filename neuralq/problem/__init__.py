"""What is minimised: the cost, the discount, the input set, and the minimisation over it."""
