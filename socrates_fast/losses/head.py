# MOVED
from socrates_fast.heads.linear import checked_head
from socrates_fast.losses import dispatch
from socrates_fast.losses.options import Options


def head_loss(hidden, weight, bias, labels, targets, index, class_weight, spec, backend, meter):
    options = Options(weight=class_weight, backend=backend)
    head = checked_head(hidden, weight, bias)
    return dispatch.head_loss(head, hidden.shape[:-1], labels, targets, index, spec, options, meter)
