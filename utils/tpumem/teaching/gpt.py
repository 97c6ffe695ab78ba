import sys

from tpucourse.models import gpt

sys.modules[__name__] = gpt
