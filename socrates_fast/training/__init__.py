"""The parts of the image trainer: settings, data, models, methods and the steps of an epoch.

`socrates_fast.workflows.train` puts them together. Nothing is imported here, so that the command line can
read the settings without importing torch.
"""
