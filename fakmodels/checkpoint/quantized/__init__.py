"""Checkpoints that other tools have quantised.

There are many such layouts, and the kernels know a few formats (ops/quant/formats.py). Each method has an `Importer`
here, which checks a config before any weights are downloaded, and later repacks one layer at a time without loss.
`methods.py` chooses the importer, and `matrices.py` finds each of a model's matrices among a checkpoint's tensors.
"""
