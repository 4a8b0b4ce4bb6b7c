"""One file for each optimizer. Written by `python -m tools.generate`: do not edit."""

from .adagrad import Adagrad
from .adam import Adam, AdamW
from .lamb import Lamb
from .lion import Lion
from .rmsprop import RMSprop
from .sgd import SGD
from .yogi import Yogi

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Lamb", "Lion", "RMSprop", "Yogi"]
