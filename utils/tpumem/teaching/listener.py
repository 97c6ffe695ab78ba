import sys

from tpucourse.models import listener

sys.modules[__name__] = listener
