"""The lowerings, by family. Each module fills the table as it is imported."""

from . import decomposed, fft, layouts
from .index import bags, indexing, scatter_reduce, selection
from .linalg import cholesky, experts, float8, lu, products, qr, spectral, triangular, wide_products
from .nn import attention, convolution, ctc, delta_rule, norms, optimizers, pooling, recurrence, resampling
from .pointwise import bessel, clamps, copies, elementwise, foreach, random, rejection, special, trigonometry
from .reduce import distances, reductions, scans, sorting

# isort: split
# These take up ops that the others have lowered.
from . import complex, float64
