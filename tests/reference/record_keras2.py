"""Writes keras2.h5 and its outputs, keras2.npz. It was run under tensorflow-cpu 2.15.1.

The model has what Keras 3 cannot load as it is: slashes in names, TensorFlow's operations as
layers, a depthwise convolution's `groups`, and models inside models.
"""

from pathlib import Path

import numpy as np
from tensorflow import keras
from tensorflow.keras import layers

keras.utils.set_random_seed(0)
inner = keras.Input((16, 16, 3))
x = layers.Conv2D(4, 3, 2, "same", name="conv1/conv")(inner)
x = layers.ReLU(6.0)(layers.BatchNormalization(name="conv1/bn")(x))
base = keras.Model(inner, x + layers.DepthwiseConv2D(3, padding="same")(x), name="base")

images = keras.Input((16, 16, 3))
x = keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.2)])(images)
x = keras.applications.resnet50.preprocess_input(x) / 64
x = keras.Sequential([base, layers.GlobalAveragePooling2D()])(x)
model = keras.Model(images, layers.Dense(3, "softmax")(layers.Dropout(0.2)(x)))

pixels = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
model.save(Path(__file__).with_name("keras2.h5"))
np.savez(Path(__file__).with_name("keras2.npz"), images=pixels, outputs=model.predict(pixels))
