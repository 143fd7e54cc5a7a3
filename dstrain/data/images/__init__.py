"""Images in rows: reading them, and turning them into tokens and pixel values.

An example holds references to its images. Where the model has an image's tokens, its `input_ids`
have negative numbers that are taken from a hash of the image. So whatever compares tokens, such as
prefix sharing or a data fingerprint, tells two images apart without knowing of images.
"""
