"""The files of Keras 2, which tf_keras reads once their descriptions are mended."""
