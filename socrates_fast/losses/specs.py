# MOVED
from socrates_fast.losses.options import Options, make_spec


def checked(rule, ignore_index=-100, reduction="mean", **numbers):
    return make_spec(rule, Options(ignore_index=ignore_index, reduction=reduction), **numbers)
