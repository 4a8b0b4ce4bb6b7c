"""Two logical CPUs for MirroredStrategy. They can only be set up before TensorFlow's first op."""

import pytest

tf = pytest.importorskip("tensorflow")

_cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
