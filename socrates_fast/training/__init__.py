"""The reference trainer. `loop.train` trains with a `config.Config`, into a folder that `runs.run.Run` opens.

Nothing is imported here, so that the command line can read the settings without importing torch.
"""
