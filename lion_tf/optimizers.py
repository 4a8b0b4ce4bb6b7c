"""`keras.optimizers`, with our step in each class whose formula is one of our rules.

Such a class extends Keras's own, and has its arguments, defaults and state. Our options follow,
keyword-only. Every other name here is Keras's own object.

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
