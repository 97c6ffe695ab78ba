import sys

from tpucourse.notebook import xprof_page

sys.modules[__name__] = xprof_page
