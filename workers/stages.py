"""The pipeline. A job, `farm check` and each segment of a bundle run this list, or the start of it."""

from farm.workers.build import BUILD, WEIGH
from farm.workers.convert import CONVERT, PARSE
from farm.workers.frontends import ANSWER, IMPORT
from farm.workers.locate import COMPARE_INSIDE, LOCATE
from farm.workers.pad import ADVISE, PAD
from farm.workers.plan import PLAN
from farm.workers.plan.limits import LIMITS
from farm.workers.verify import VERIFY

STAGES = [
    IMPORT,
    ANSWER,
    LIMITS,
    CONVERT,
    PARSE,
    PLAN,
    PAD,
    ADVISE,
    BUILD,
    WEIGH,
    VERIFY,
    COMPARE_INSIDE,
    LOCATE,
]
