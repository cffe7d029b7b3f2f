"""What any program needs from Python and the operating system."""
