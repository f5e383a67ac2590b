"""Pure integer maths that decides the order. All of it is part of the state format."""
