"""The reference trainer. `loop.train` runs a `config.Config`; `run.Run` opens the folder it leaves.

Nothing is imported here, so that the command line can read the settings without importing torch.
"""
