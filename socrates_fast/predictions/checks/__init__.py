"""Take the values of the chosen columns; refuse those that misfit their role, and warn of odd ones."""
