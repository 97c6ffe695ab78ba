import sys

from tpucourse.models import head

sys.modules[__name__] = head
