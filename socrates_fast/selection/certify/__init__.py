"""The statistics behind certificates: binomial and betting tests, and the searches over thresholds.

SciPy's statistics take a second to import, so a selector imports these modules only to fit or to audit.
"""

# Pickled selectors name this path.
from socrates_fast.selection.fits import Fit as Fit
