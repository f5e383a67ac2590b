"""What the commands find out about data and recipes. It returns plain data and prints nothing."""
