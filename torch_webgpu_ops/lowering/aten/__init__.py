"""The lowerings, by family. Each module fills the table as it is imported."""

from . import decomposed, fft, layouts
from .index import indexing, scatter_reduce, selection
from .linalg import experts, products, triangular, wide_products
from .nn import attention, convolution, delta_rule, norms, optimizers, pooling, resampling
from .pointwise import bessel, clamps, copies, elementwise, foreach, random, special, trigonometry
from .reduce import distances, reductions, scans, sorting

# isort: split
# These take up ops that the others have lowered.
from . import complex, float64
