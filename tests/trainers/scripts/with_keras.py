import os
import time

import keras
import numpy
import parts
import torch


class Work(keras.layers.Layer):
    def call(self, x):
        parts.work()
        return x


class Timer(keras.callbacks.Callback):
    steps_s = 0

    def on_train_batch_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_train_batch_end(self, *_, **__):
        self.steps_s += time.perf_counter() - self.began


if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(8), Work(), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(), "mse")
saved = f"saved-{parts.rank()}.weights.h5"
if os.path.exists(saved):
    model.optimizer.build(model.trainable_variables)
    model.load_weights(saved)
x, y = numpy.ones((160, 16), "float32"), numpy.ones((160, 1), "float32")
callbacks = [timer := Timer(), keras.callbacks.ModelCheckpoint(saved, save_weights_only=True)]
model.fit(x, y, 8, epochs=3, validation_data=(x[:16], y[:16]), callbacks=callbacks, verbose=0)
parts.write(steps=int(model.optimizer.iterations.value), steps_s=timer.steps_s)
