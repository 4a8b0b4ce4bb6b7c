"""`keras.optimizers`, with our step in each class whose formula is one of our rules.

Such a class extends Keras's own, and has its arguments, defaults and state. Our options follow,
keyword-only. Every other name here is Keras's own object.

A string such as `"adam"` still gives Keras's class. Keras's own code takes the step, with a
warning, for a subclass with its own `update_step`, for a negative decay, and for clipping with
accumulation under several replicas.

Files pass both ways between these classes and Keras's. `load_model` gives the class that was saved,
so import `lion_tf` first. Where it is not installed, pass
`custom_objects={"lion_tf.optimizers>AdamW": keras.optimizers.AdamW}`. That needs a run without our
options and without `exclude_from_weight_decay`.

16-bit weights, their slots and their EMA are rounded stochastically. Accumulated gradients,
float16's second moments, Adafactor's factors and Nadam's product are then float32.
`rounding="nearest"` gives Keras's dtypes and rounding.

To edit an int8 slot, change `slot.numpy()` and assign that. `load_weights` and `set_weights`
convert a drop-in's state to and from int8. `tf.train.Checkpoint` and our own classes refuse that
change.

>>> import keras
>>> from lion_tf import optimizers
>>> w = keras.Variable([1.0, 1.0])
>>> optimizers.Lion(0.25).apply([keras.ops.array([3.0, -3.0])], [w])
>>> w.numpy().tolist()
[0.75, 1.25]
"""

from keras.optimizers import *  # noqa: F403 - Editors find the signatures here too.

from ._keras import drop_in as _drop_in

globals().update({stock.__name__: _drop_in.drop_in_for(stock) for stock in _drop_in.DIALECTS})
