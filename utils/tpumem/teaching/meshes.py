import sys

from tpucourse.models import meshes

sys.modules[__name__] = meshes
