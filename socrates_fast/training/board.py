from socrates_fast.training.progress import require_tensorboard as require_tensorboard  # MOVED
