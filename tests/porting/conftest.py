"""Two CPU devices for JAX and for TensorFlow, which can only be set up before their first op."""

import contextlib

import jax
import tensorflow as tf

with contextlib.suppress(RuntimeError):
    jax.config.update("jax_num_cpu_devices", 2)
with contextlib.suppress(RuntimeError):
    _cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
