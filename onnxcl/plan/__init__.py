"""What the compiler is told and what it produces, as plain data."""
