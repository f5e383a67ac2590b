"""What every step is built on: the step itself, its context, and the two protocols."""
