"""What holds on each of Keras's backends. Nothing here imports TensorFlow itself."""
