"""Running a rule over TensorFlow's variables. It knows nothing of Keras.

`in_place.apply_updates` is the entry. On a CPU it runs the fused kernels (`kernels.py`), and
elsewhere XLA's own operations (`ops.py`), with the same values.
"""
