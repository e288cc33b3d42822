"""Every primitive, and the helpers that build on them. A file holds one family."""

from converters.ir.ops.bits import *  # noqa: F403
from converters.ir.ops.caches import *  # noqa: F403
from converters.ir.ops.composites import *  # noqa: F403
from converters.ir.ops.control import *  # noqa: F403
from converters.ir.ops.dimensions import *  # noqa: F403
from converters.ir.ops.elementwise import *  # noqa: F403
from converters.ir.ops.exact import *  # noqa: F403
from converters.ir.ops.formulas import *  # noqa: F403
from converters.ir.ops.linear import *  # noqa: F403
from converters.ir.ops.movement import *  # noqa: F403
from converters.ir.ops.projections import *  # noqa: F403
from converters.ir.ops.quantization import *  # noqa: F403
from converters.ir.ops.reductions import *  # noqa: F403
from converters.ir.ops.resizing import *  # noqa: F403
from converters.ir.ops.sampling import *  # noqa: F403
from converters.ir.ops.scans import *  # noqa: F403
from converters.ir.ops.scatters import *  # noqa: F403
from converters.ir.ops.sorting import *  # noqa: F403
from converters.ir.ops.windows import *  # noqa: F403
