"""Running a program in TensorFlow."""
