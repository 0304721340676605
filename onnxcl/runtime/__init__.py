"""Everything that touches a driver: devices, arrays, built programs, and the replay of a plan."""
